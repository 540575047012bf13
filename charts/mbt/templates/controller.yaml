apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-site
  labels: {{- include "mbt.labels" (list . "controller") | nindent 4 }}
data:
  site.json: {{ include "mbt.site" . | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-controller
  labels: {{- include "mbt.labels" (list . "controller") | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "mbt.labels" (list . "controller") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "mbt.labels" (list . "controller") | nindent 8 }}
      annotations:
        checksum/site: {{ include "mbt.site" . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ .Release.Name }}-controller
      {{- include "mbt.pod" . | nindent 6 }}
      containers:
        - name: controller
          {{- include "mbt.siteContainer" . | nindent 10 }}
          command: [mbt-controller, /site/site.json, --namespace, {{ .Release.Namespace | quote }}]
          # It listens on loopback only, which the kubelet's own probes cannot reach.
          {{- $probe := list "python" "-Sc" "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8080/health')" }}
          startupProbe:
            exec: {command: {{ toJson $probe }}}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 90
          # It fails once the scheduler has hung for ten minutes.
          livenessProbe:
            exec: {command: {{ toJson $probe }}}
            periodSeconds: 60
            timeoutSeconds: 30
      volumes: {{- include "mbt.siteVolumes" . | nindent 8 }}
---
# Gives the pods of a training Job the name of their first.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-peers
  labels: {{- include "mbt.labels" (list . "job") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "mbt.labels" (list . "job") | nindent 4 }}
