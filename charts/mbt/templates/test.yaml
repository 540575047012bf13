apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-test
  labels: {{- include "mbt.labels" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "mbt.pod" . | nindent 2 }}
  containers:
    - name: test
      {{- include "mbt.siteContainer" . | nindent 6 }}
      command: [python, -m, mbt_runner.self_test, /site/site.json]
  volumes: {{- include "mbt.siteVolumes" . | nindent 4 }}
