# The image for gke.sh. From the checkout's root: docker build --platform linux/amd64 -f launch/Dockerfile -t IMAGE .
# For GPUs add --build-arg EXTRA=cuda (CUDA 13) or EXTRA=cuda12.
FROM python:3.14-slim
WORKDIR /vmmoe
COPY pyproject.toml requirements.txt README.md ./
COPY configs configs
COPY data_prep data_prep
COPY vmmoe_jax vmmoe_jax
COPY launch launch
ARG EXTRA=tpu
RUN UV_NO_CACHE=1 launch/host.sh install --extra "$EXTRA"
