{{- if not .Values.store.existingClaim }}
{{ include "mbt.volume" (list . "store" .Values.store .Values.store.accessMode) }}
---
{{- end }}
{{- if not (or .Values.mlflow.external.url .Values.mlflow.postgresSecret) }}
{{ include "mbt.volume" (list . "mlflow" .Values.mlflow "ReadWriteOnce") }}
{{- end }}
