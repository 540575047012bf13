"""What runs in a container: each stage with its settings, prompts, engines and metrics."""

import os

# Set before the libraries that read them are imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
