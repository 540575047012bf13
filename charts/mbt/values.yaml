# Where Jobs run. `mbt-run render --site FILE` reads this section too.
site:
  # The `gpu` target of stages/Dockerfile. No image is published: build and push your own.
  image: mbt-runner/gpu:0.1.0
  # Names of Secrets for pulling both images.
  imagePullSecrets: []
  # The user and group of every pod. They share one, so that checkpoints can be hard-linked.
  user: 10001
  # The name of a Secret whose key `token` is a Hugging Face token.
  hubTokenSecret: ""
  # More environment for Jobs and the controller, such as HF_ENDPOINT, or HF_HUB_CACHE with HF_HUB_OFFLINE.
  env: {}
  gpu:
    # The resource that Jobs ask for.
    resource: nvidia.com/gpu
    # The memory of one GPU, from which each Job's number of GPUs is worked out.
    memoryGib: 80
    # The most GPUs that one pod can have. A long generation asks for this many.
    perNode: 8
    # The most GPUs that all experiments together hold at once.
    budget: 8
    # These two apply to Jobs that ask for GPUs.
    nodeSelector: {}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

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
  # Default: the cluster's default class. It must support hard links.
  storageClass: ""
  # ReadWriteOnce will do on a cluster of one node.
  accessMode: ReadWriteMany

mlflow:
  # The volume of its SQLite database, kept on uninstall. It must not be NFS, which corrupts SQLite.
  size: 10Gi
  storageClass: ""
  resources:
    requests: {cpu: 250m, memory: 768Mi}
    limits: {memory: 2Gi}
