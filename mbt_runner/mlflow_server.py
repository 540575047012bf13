"""Starts the chart's MLflow. Given a database URI that it cannot read, MLflow would print the password."""

import os
import re
import sys

_VARIABLE = "MLFLOW_BACKEND_STORE_URI"


def database_uri(given: str) -> str:
    if found := re.fullmatch(r"postgres(?:ql)?(?:\+\w+)?://((?:[^@/?#\[\]\s]*@)?[^@\s]+)", given.strip()):
        return f"postgresql+psycopg://{found[1]}"
    if given.startswith("sqlite:"):
        return given
    sys.exit(
        "The `uri` of mlflow.postgresSecret is not postgresql://USER:PASSWORD@HOST/DATABASE. "
        "Percent-encode the password's special characters."
    )


if __name__ == "__main__":
    environment = {**os.environ, _VARIABLE: database_uri(os.environ[_VARIABLE])}
    os.execve(sys.executable, [sys.executable, "-Pm", "mlflow", "server", *sys.argv[1:]], environment)
