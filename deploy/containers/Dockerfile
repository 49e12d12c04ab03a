# From the root of a checkout:  docker build -f deploy/containers/Dockerfile -t stretto .

# The devel image, since Triton needs a C compiler at run time, and FlashInfer needs nvcc for
# any dtype or head size that is not prebuilt.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# KubeRay's probes call wget.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3-dev python3-venv wget \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1

# Prebuilt kernels work only with these versions, so later installs are pinned to them.
ENV PIP_CONSTRAINT=/opt/constraints.txt
RUN printf '%s\n' torch==2.11.0 flashinfer-python==0.6.18.post1 apache-tvm-ffi==0.1.16 \
      > "$PIP_CONSTRAINT" \
 && pip install torch flashinfer-python

# Ampere, Ada and Hopper. The image runs on no other GPU unless it is named here.
ARG CUDA_ARCHITECTURES="8.0 9.0a"
ARG DTYPES="bfloat16"
ARG HEAD_SIZES="64 128"
# Parallel compile jobs. Each takes several GB of memory.
ARG MAX_JOBS=4
COPY deploy/containers/prebuild.py /opt/prebuild.py
RUN FLASHINFER_CUDA_ARCH_LIST="$CUDA_ARCHITECTURES" FLASHINFER_WORKSPACE_BASE=/tmp/kernels \
      python /opt/prebuild.py --dtypes $DTYPES --head-sizes $HEAD_SIZES \
 && rm -rf /tmp/kernels

# More packages, such as ray[default] for KubeRay, or your plug-ins.
ARG PACKAGES=""
RUN --mount=type=bind,target=/source,rw set -f && pip install '/source[cuda,vision]' $PACKAGES

# Models and compiled kernels go under ~/.cache: mount a volume there.
RUN useradd --create-home --uid 10001 stretto \
 && install --directory --owner stretto /home/stretto/.cache
USER 10001
WORKDIR /home/stretto
ENV TRITON_CACHE_DIR=/home/stretto/.cache/triton

EXPOSE 8000
HEALTHCHECK --start-period=20m --interval=15s --timeout=15s \
  CMD ["wget", "--quiet", "--tries=1", "--output-document=-", "http://127.0.0.1:8000/health"]
ENTRYPOINT ["stretto", "serve", "--host", "0.0.0.0"]
