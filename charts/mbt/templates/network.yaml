{{- if .Values.networkPolicy }}
{{- /* Who may connect to each component. A port-forward is not subject to these. */}}
{{- range $component, $callers := dict "controller" list "job" (list "job") "mlflow" (list "controller" "job" "test") }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
  labels: {{- include "mbt.labels" (list $ $component) | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "mbt.labels" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  {{- with $callers }}
  ingress:
    - from:
        {{- range . }}
        - podSelector:
            matchLabels: {{- include "mbt.labels" (list $ .) | nindent 14 }}
        {{- end }}
  {{- end }}
{{- end }}
{{- end }}
