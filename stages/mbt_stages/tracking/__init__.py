"""Logs steps to MLflow. The store holds the truth, so anything that fails here is sent again later."""

import os

# By default, one call to a server that is down blocks for about four minutes.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
# A Secret made from a file ends in a line break, and the error that this causes would quote the secret.
for _name in {f"MLFLOW_TRACKING_{part}" for part in ("TOKEN", "USERNAME", "PASSWORD")} & os.environ.keys():
    os.environ[_name] = "".join(os.environ[_name].splitlines()).strip()

SERVER_VARIABLE = "MBT_MLFLOW_URL"
"""Set by the chart. `MLFLOW_TRACKING_URI` is not read: one left in a shell must not send a run elsewhere."""
DATABASE_VARIABLE = "MBT_MLFLOW_DATABASE"
"""Names what holds the server's runs. Another database has been sent nothing."""
ARTIFACTS_VARIABLE = "MBT_MLFLOW_ARTIFACTS"
"""`link` for a server that mounts the store. A lab's own gets only the `path`, or an `upload`."""
