# Where Jobs run. `mbt-run render --site FILE` reads this section too.
site:
  # The `gpu` target of stages/Dockerfile. No image is published: build and push your own.
  image: mbt-runner/gpu:0.1.0
  # Names of Secrets for pulling both images.
  imagePullSecrets: []
  # The user and group of every pod. They share one, so that checkpoints can be hard-linked.
  user: 10001
  # More environment for Jobs and the controller, such as HTTPS_PROXY or NCCL_SOCKET_IFNAME.
  # Every user can read it, so it must hold no secret.
  env: {}
  # The kinds of GPU. A Job takes the first that can hold its model and has room.
  # A key that a pool leaves out has the value shown here.
  pools:
    - name: default
      # The resource that Jobs ask for. They tolerate the NoSchedule taint of the same name.
      resource: nvidia.com/gpu
      # The memory of one GPU, from which each Job's number of GPUs is worked out.
      memoryGib: 80
      # The most GPUs that one pod can have. Training that needs more takes several pods.
      perNode: 8
      # The most of these GPUs that all experiments hold at once. They share them evenly.
      budget: 8
      # For a cluster that needs one to give pods their GPUs, such as `nvidia` on k3s.
      runtimeClass: ""
      nodeSelector: {}
      tolerations: []
  # Where pods with no GPU run: the controller, MLflow, and Jobs that download, load and score.
  cpu:
    nodeSelector: {}
    tolerations: []
  # The PriorityClass of every Job.
  priorityClass: ""
  # A Kueue LocalQueue. Jobs are then created suspended, and Kueue starts them.
  queue: ""
  # Multiplies the host memory that Jobs ask for.
  memoryScale: 1
  # A Job that reports no progress for this long is restarted, with twice as long the next time.
  stallMinutes: 60
  hub:
    # A Secret whose key `token` is a Hugging Face token. Only the controller and Jobs that download get it.
    tokenSecret: ""
    # The URL of a mirror.
    endpoint: ""
    # A claim with a Hugging Face cache at its top, as `hf download --cache-dir` fills it.
    # It is mounted read-only, and needs `offline`.
    cacheClaim: ""
    # Never asks a hub. Models and datasets come from the cache, or with the spec.
    offline: false
  # Keys that specs may name in `api_key_env`. Each is the `token` of a Secret, and goes only to its endpoint:
  # {env: OPENAI_API_KEY, secret: openai, endpoint: https://api.openai.com/v1}
  apiKeys: []
  # Lets a spec set `trust_remote_code`, which runs Python files that come with a model.
  allowRemoteCode: false
  # Off forbids code that users send with a spec, be it a function or the code in a model's folder.
  allowUserCode: true

# Who may run experiments: RBAC subjects such as {kind: Group, name: researchers}.
# They are bound to the Role RELEASE-user, which can also be bound by other means.
users: []

# Lets only this release's pods reach MLflow, and only its Jobs reach each other.
networkPolicy: true

controller:
  # The `controller` target of stages/Dockerfile. MLflow runs from it too.
  image: mbt-runner/controller:0.1.0
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}

# The volume that holds every result, checkpoint and downloaded model. It is kept on uninstall.
store:
  # Use this claim instead of making one.
  existingClaim: ""
  size: 1Ti
  # Default: the cluster's default class. It must support hard and symbolic links.
  storageClass: ""
  # ReadWriteOnce will do for a lab of one node.
  accessMode: ReadWriteMany

mlflow:
  # The volume of its SQLite database, kept on uninstall. It must not be NFS, which corrupts SQLite.
  size: 10Gi
  storageClass: ""
  # Use PostgreSQL instead: a Secret whose key `uri` is postgresql://USER:PASSWORD@HOST/DATABASE.
  postgresSecret: ""
  resources:
    requests: {cpu: 250m, memory: 768Mi}
    limits: {memory: 2Gi}
  # Use the lab's own server, and install none.
  external:
    url: ""
    # A Secret with the keys MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN.
    # The controller and every Job get all its keys as environment.
    credentialsSecret: ""
    # Sends checkpoints and samples too. Otherwise a run has their path in the store.
    uploadArtifacts: false
