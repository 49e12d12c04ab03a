# One server on one node. Set `image` to where you pushed it, and then:
#   kubectl create secret generic stretto --from-literal=STRETTO_API_KEY=... [--from-literal=HF_TOKEN=...]
#   kubectl apply -f kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stretto
spec:
  replicas: 1
  progressDeadlineSeconds: 1800
  strategy:  # an update needs no spare GPU
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: stretto}
  template:
    metadata:
      labels: {app: stretto}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 50  # beyond preStop and --shutdown-timeout
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: stretto
          image: registry.example.com/stretto:latest
          command: [stretto, serve]
          args:
            - Qwen/Qwen3-0.6B
            - --host=0.0.0.0
            - --tensor-parallel-size=1
            - --data-parallel-size=1
            - --log-format=json
          envFrom:
            - secretRef: {name: stretto}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}  # the product of the two parallel sizes
          startupProbe:  # the port opens once the model is loaded
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:  # not /health: the server restarts a replica itself, and keeps its requests
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # until the Service has stopped sending requests here
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: cache, mountPath: /home/stretto/.cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {}}  # a claim here would keep the model between pods
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: stretto
spec:
  selector: {app: stretto}
  ports:
    - {name: http, port: 8000, targetPort: http}
