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
          {{- include "mbt.container" . | nindent 10 }}
          command: [mbt-controller, /site/site.json, --namespace, {{ .Release.Namespace | quote }}]
          env:
            {{- include "mbt.env" (merge (deepCopy .Values.site.env) (dict "HF_HOME" "/store/hub" "MBT_MLFLOW_URL" (include "mbt.mlflowUrl" .))) | trim | nindent 12 }}
            {{- with .Values.site.hubTokenSecret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ . | quote }}, key: token}
            {{- end }}
          # It listens on loopback only, which the kubelet's own probes cannot reach.
          startupProbe:
            exec:
              command: [python, -Sc, "import socket; socket.create_connection(('127.0.0.1', 8080))"]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          resources: {{- toYaml .Values.controller.resources | nindent 12 }}
          volumeMounts:
            - {name: store, mountPath: /store}
            - {name: site, mountPath: /site, readOnly: true}
            - {name: scratch, mountPath: /scratch}
      volumes:
        - {name: store, persistentVolumeClaim: {claimName: {{ include "mbt.claim" . | quote }}}}
        - {name: site, configMap: {name: {{ .Release.Name }}-site}}
        - {name: scratch, emptyDir: {}}
