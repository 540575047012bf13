{{- if not .Values.store.existingClaim }}
{{ include "mbt.volume" (list . "store" .Values.store .Values.store.accessMode) }}
---
{{- end }}
{{ include "mbt.volume" (list . "mlflow" .Values.mlflow "ReadWriteOnce") }}
