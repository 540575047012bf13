{{- $name := printf "%s-mlflow" .Release.Name }}
{{- $service := printf "%s.%s" $name .Release.Namespace }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "mbt.labels" (list . "mlflow") | nindent 4 }}
spec:
  selector: {{- include "mbt.labels" (list . "mlflow") | nindent 4 }}
  ports:
    - {name: http, port: 5000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "mbt.labels" (list . "mlflow") | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "mbt.labels" (list . "mlflow") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "mbt.labels" (list . "mlflow") | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "mbt.pod" . | nindent 6 }}
      containers:
        - name: mlflow
          {{- include "mbt.container" . | nindent 10 }}
          command:
            - mlflow
            - server
            - --host=0.0.0.0
            - --port=5000
            - --workers=1
            - --backend-store-uri=sqlite:////database/mlflow.db
            - --artifacts-destination=/store/mlflow/artifacts
            # It answers 403 to any other name, and needs each with its port.
            - --allowed-hosts={{ $name }}:*,{{ $service }}:*,{{ $service }}.svc:*,{{ $service }}.svc.cluster.local:*,localhost:*,127.0.0.1:*
          env:
            {{- include "mbt.env" (dict "MLFLOW_SERVER_ENABLE_JOB_EXECUTION" "false") | trim | nindent 12 }}
          ports:
            - {name: http, containerPort: 5000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 3
            timeoutSeconds: 10
          resources: {{- toYaml .Values.mlflow.resources | nindent 12 }}
          volumeMounts:
            - {name: database, mountPath: /database}
            # Artifacts are hard links to the store's own files, so a write through the server would change those.
            - {name: store, mountPath: /store, readOnly: true}
            - {name: scratch, mountPath: /scratch}
      volumes:
        - {name: database, persistentVolumeClaim: {claimName: {{ $name }}}}
        - {name: store, persistentVolumeClaim: {claimName: {{ include "mbt.claim" . | quote }}}}
        - {name: scratch, emptyDir: {}}
