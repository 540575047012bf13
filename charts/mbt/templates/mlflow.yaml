{{- if not .Values.mlflow.external.url }}
{{- $name := printf "%s-mlflow" .Release.Name }}
{{- $postgres := .Values.mlflow.postgresSecret }}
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
            - python
            - -m
            - mbt_runner.mlflow_server
            - --host=0.0.0.0
            - --port=5000
            - --workers=1
            - --artifacts-destination=/store/mlflow/artifacts
            # It answers 403 to any other name, and needs each with its port.
            - --allowed-hosts={{ $name }}:*,{{ $service }}:*,{{ $service }}.svc:*,{{ $service }}.svc.cluster.local:*,localhost:*,127.0.0.1:*
          env:
            {{- include "mbt.env" (dict "MLFLOW_SERVER_ENABLE_JOB_EXECUTION" "false") | trim | nindent 12 }}
            - name: MLFLOW_BACKEND_STORE_URI
              {{- if $postgres }}
              valueFrom:
                secretKeyRef: {name: {{ $postgres | quote }}, key: uri}
              {{- else }}
              value: sqlite:////database/mlflow.db
              {{- end }}
          ports:
            - {name: http, containerPort: 5000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 60
            timeoutSeconds: 30
          resources: {{- toYaml .Values.mlflow.resources | nindent 12 }}
          volumeMounts:
            {{- if not $postgres }}
            - {name: database, mountPath: /database}
            {{- end }}
            # Artifacts are hard links to the store's own files, so a write through the server would change those.
            - {name: store, mountPath: /store, readOnly: true}
            - {name: scratch, mountPath: /scratch}
      volumes:
        {{- if not $postgres }}
        - {name: database, persistentVolumeClaim: {claimName: {{ $name }}}}
        {{- end }}
        - {name: store, persistentVolumeClaim: {claimName: {{ include "mbt.claim" . | quote }}}}
        - {name: scratch, emptyDir: {}}
{{- end }}
