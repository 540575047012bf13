{{/* Takes (list $ component). The command line finds the pods by these. */}}
{{- define "mbt.labels" -}}
app.kubernetes.io/name: mbt-runner
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "mbt.claim" -}}
{{ .Values.store.existingClaim | default (printf "%s-store" .Release.Name) }}
{{- end }}

{{- define "mbt.site" -}}
{{- $mlflow := .Values.mlflow -}}
{{- $derived := dict "release" .Release.Name "claim" (include "mbt.claim" .) "externalMlflow" $mlflow.external "postgresSecret" $mlflow.postgresSecret -}}
{{ merge $derived .Values.site | toJson }}
{{- end }}

{{- define "mbt.pod" -}}
enableServiceLinks: false
nodeSelector: {{ toJson .Values.site.cpu.nodeSelector }}
tolerations: {{ toJson .Values.site.cpu.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ .Values.site.user | int64 }}
  runAsGroup: {{ .Values.site.user | int64 }}
  fsGroup: {{ .Values.site.user | int64 }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.site.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "mbt.container" -}}
image: {{ .Values.controller.image | quote }}
workingDir: /scratch
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes a dict of variables, which win over these defaults. */}}
{{- define "mbt.env" -}}
{{- range $name, $value := merge (deepCopy .) (dict "USER" "mbt" "HOME" "/scratch" "TMPDIR" "/scratch" "MLFLOW_DISABLE_TELEMETRY" "true") }}
- {name: {{ $name | quote }}, value: {{ $value | quote }}}
{{- end }}
{{- end }}

{{/* What the controller's container and the test's have in common. */}}
{{- define "mbt.siteContainer" -}}
{{ include "mbt.container" . }}
env:
  {{- include "mbt.env" .Values.site.env | trim | nindent 2 }}
  {{- with .Values.site.hub.tokenSecret }}
  - name: HF_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ . | quote }}, key: token}
  {{- end }}
{{- with .Values.mlflow.external.credentialsSecret }}
envFrom:
  - secretRef: {name: {{ . | quote }}}
{{- end }}
resources: {{ toJson .Values.controller.resources }}
volumeMounts:
  - {name: store, mountPath: /store}
  - {name: site, mountPath: /site, readOnly: true}
  - {name: scratch, mountPath: /scratch}
  {{- if .Values.site.hub.cacheClaim }}
  - {name: hub, mountPath: /hub, readOnly: true}
  {{- end }}
{{- end }}

{{- define "mbt.siteVolumes" -}}
- {name: store, persistentVolumeClaim: {claimName: {{ include "mbt.claim" . | quote }}}}
- {name: site, configMap: {name: {{ .Release.Name }}-site}}
- {name: scratch, emptyDir: {}}
{{- with .Values.site.hub.cacheClaim }}
- {name: hub, persistentVolumeClaim: {claimName: {{ . | quote }}, readOnly: true}}
{{- end }}
{{- end }}

{{/* Takes (list $ component values accessMode). */}}
{{- define "mbt.volume" -}}
{{- $values := index . 2 -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ (index . 0).Release.Name }}-{{ index . 1 }}
  labels: {{- include "mbt.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ index . 3 }}]
  {{- with $values.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests:
      storage: {{ $values.size | quote }}
{{- end }}
