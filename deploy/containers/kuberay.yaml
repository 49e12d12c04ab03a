# Replicas on several nodes. It needs the KubeRay operator, and:
#   an image built with --build-arg PACKAGES='ray[default]==2.61.*'
#   a ReadOnlyMany claim `models` that holds the model's folder: every pod has it at one path
#   kubectl create secret generic stretto --from-literal=STRETTO_API_KEY=... --from-literal=RAY_AUTH_TOKEN=...
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: stretto-ray
spec:
  headGroupSpec:
    rayStartParams: {num-cpus: "0", num-gpus: "0", disable-usage-stats: "true"}
    template:
      metadata:
        labels: {part-of: stretto}
      spec:
        containers:
          - name: ray
            image: &image registry.example.com/stretto:latest
            env: &ray-env
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: stretto, key: RAY_AUTH_TOKEN}
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        metadata:
          labels: {part-of: stretto}
        spec:
          containers:
            - name: ray
              image: *image
              env: *ray-env
              resources:
                limits: {cpu: "12", memory: 64Gi, nvidia.com/gpu: 2}
              volumeMounts:
                - {name: models, mountPath: /models, readOnly: true}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 24Gi}}
---
# The supervisor and the fronts. Their pod joins the cluster as a node that offers nothing.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stretto
spec:
  replicas: 1
  progressDeadlineSeconds: 1800
  strategy: {type: Recreate}  # the old server holds the GPUs until it ends
  selector:
    matchLabels: {app: stretto}
  template:
    metadata:
      labels: {app: stretto, part-of: stretto}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 50  # beyond preStop and --shutdown-timeout
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: stretto
          image: registry.example.com/stretto:latest
          command:
            - bash
            - -c
            - >-
              ray start --address=stretto-ray-head-svc:6379 --num-cpus=0 --num-gpus=0
              --object-store-memory=100000000 && exec stretto serve "$@"
            - bash
          args:
            - /models/Qwen3-8B
            - --host=0.0.0.0
            - --ray-address=stretto-ray-head-svc:6379
            - --device=cuda
            - --tensor-parallel-size=2
            - --data-parallel-size=2
            - --log-format=json
          env:
            - {name: RAY_AUTH_MODE, value: token}
          envFrom:
            - secretRef: {name: stretto}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 8Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
---
apiVersion: v1
kind: Service
metadata:
  name: stretto
spec:
  selector: {app: stretto}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Gloo and NCCL have no authentication, so only these pods may reach each other's ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stretto
spec:
  podSelector:
    matchLabels: {part-of: stretto}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {part-of: stretto}
    - ports:
        - port: 8000
