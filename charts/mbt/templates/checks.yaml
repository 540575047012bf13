{{- /* What the values schema cannot say clearly. This renders nothing. */}}
{{- $names := list }}
{{- range .Values.site.pools }}
{{- $names = append $names (.name | default "default") }}
{{- end }}
{{- if ne (len $names) (len (uniq $names)) }}
{{- fail "Give each of site.pools a name of its own." }}
{{- end }}
{{- if and .Values.site.hub.cacheClaim (not .Values.site.hub.offline) }}
{{- fail "site.hub.cacheClaim is read-only, so it needs site.hub.offline: true." }}
{{- end }}
{{- $external := .Values.mlflow.external }}
{{- if and $external.url .Values.mlflow.postgresSecret }}
{{- fail "mlflow.postgresSecret is for the bundled server. Set either it or mlflow.external.url." }}
{{- end }}
{{- if and (or $external.credentialsSecret $external.uploadArtifacts) (not $external.url) }}
{{- fail "mlflow.external needs a url." }}
{{- end }}
