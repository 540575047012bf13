apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-controller
  labels: {{- include "mbt.labels" (list . "controller") | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-controller
  labels: {{- include "mbt.labels" (list . "controller") | nindent 4 }}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete, list]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-controller
  labels: {{- include "mbt.labels" (list . "controller") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-controller}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-controller, namespace: {{ .Release.Namespace | quote }}}
---
# All that the command needs. It has no exec, which would hand over the controller's token.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-user
  labels: {{- include "mbt.labels" (list . "user") | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods, resourcequotas], verbs: [list]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
{{- with .Values.users }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $.Release.Name }}-user
  labels: {{- include "mbt.labels" (list $ "user") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $.Release.Name }}-user}
subjects: {{ toJson . }}
{{- end }}
