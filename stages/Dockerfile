# Build from the repository's root:
#   docker build -f stages/Dockerfile --target controller -t REGISTRY/controller:0.1.0 .
#   docker build -f stages/Dockerfile --target gpu -t REGISTRY/gpu:0.1.0 .

# The controller and MLflow. It has no torch.
FROM python:3.12-slim-bookworm AS controller
COPY . /src
RUN python3 /src/stages/pins.py >/src/pins.txt \
    && python3 -m venv /opt/mbt && /opt/mbt/bin/pip install --no-cache-dir -c /src/pins.txt '/src[controller]'
ENV PATH=/opt/mbt/bin:$PATH
USER 10001:10001
CMD ["mbt-controller"]

# Every Job. The base brings CUDA, torch and vLLM.
FROM vllm/vllm-openai:v0.31.0 AS gpu
COPY . /src
RUN python3 /src/stages/pins.py >/src/pins.txt && python3 -m pip install --no-cache-dir -c /src/pins.txt '/src[gpu]'
# gpt-oss's vocabulary is not on the hub. Without this, vLLM would fetch it from OpenAI in every Job.
ENV TIKTOKEN_ENCODINGS_BASE=/opt/tiktoken
RUN mkdir /opt/tiktoken && python3 -c "import urllib.request as r; \
    r.urlretrieve('https://openaipublic.blob.core.windows.net/encodings/o200k_base.tiktoken', '/opt/tiktoken/o200k_base.tiktoken')"
USER 10001:10001
ENTRYPOINT []
CMD ["mbt-stage"]
