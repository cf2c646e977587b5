{{- if not .Values.etcd.external.endpoints }}
{{- $settings := .Values.etcd }}
{{- $name := printf "%s-etcd" (include "baton.name" .) }}
{{- $it := dict "root" . "component" "etcd" "suffix" "etcd" "settings" $settings }}
{{- $secrets := dict "etcd" (include "baton.etcdTlsSecret" .) }}
{{- $peerScheme := ternary "https" "http" (empty $settings.plainPeers) }}
{{- $peers := list }}
{{- range until (int $settings.members) }}
{{- $member := printf "%s-%d" $name . }}
{{- $peers = append $peers (printf "%s=%s://%s:2380" $member $peerScheme (include "baton.etcdHost" (dict "root" $ "member" $member))) }}
{{- end }}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- $members := dig "metadata" "annotations" "baton/members" "" . }}
{{- if ne $members (toString (int $settings.members)) }}
{{- fail (printf "etcd.members was %s at the install, and new members would form a second cluster; keep it, or move to etcd.external" $members) }}
{{- end }}
{{- /* Members store each other's URLs at their first start, and go on dialling those. */}}
{{- $scheme := dig "metadata" "annotations" "baton/peer-scheme" "http" . }}
{{- if and (ne $members "1") (ne $scheme $peerScheme) }}
{{- fail (printf "etcd's members were installed to call each other over %s, and would lose each other; set etcd.plainPeers to %t" $scheme (eq $scheme "http")) }}
{{- end }}
{{- end }}
{{- $self := include "baton.etcdHost" (dict "root" . "member" "$(POD_NAME)") }}
{{- $any := ternary "[::]" "0.0.0.0" (eq .Values.listenAddress "::") }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
  annotations: {baton/members: "{{ int $settings.members }}", baton/peer-scheme: {{ $peerScheme }}}
spec:
  serviceName: {{ $name }}
  replicas: {{ int $settings.members }}
  {{- /* No member is ready without a quorum. */}}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "baton.selector" $it | nindent 6 }}
  template:
    metadata: {{- include "baton.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "baton.pod" $it | nindent 6 }}
      containers:
        - name: etcd
          image: {{ $settings.image | quote }}
          securityContext: {{ include "baton.securityContext" (list $it "securityContext") }}
          command: [etcd]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/etcd/data
            - --listen-client-urls=https://{{ $any }}:2379
            - --listen-peer-urls={{ $peerScheme }}://{{ $any }}:2380
            - --listen-metrics-urls=http://{{ $any }}:2381
            - --advertise-client-urls=https://{{ $self }}:2379
            - --initial-advertise-peer-urls={{ $peerScheme }}://{{ $self }}:2380
            - --initial-cluster={{ join "," $peers }}
            - --initial-cluster-token={{ include "baton.cluster" . }}
            {{- range $port := ternary (list "" "peer-") (list "") (eq $peerScheme "https") }}
            - --{{ $port }}cert-file=/etc/baton/etcd/tls.crt
            - --{{ $port }}key-file=/etc/baton/etcd/tls.key
            - --{{ $port }}trusted-ca-file=/etc/baton/etcd/ca.crt
            - --{{ $port }}client-cert-auth
            {{- end }}
            - --auto-compaction-mode=periodic
            - --auto-compaction-retention={{ $settings.compaction }}
            - --quota-backend-bytes={{ mul $settings.quotaMiB 1048576 }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          {{- /* No liveness probe: /health fails without a quorum, which a restart does not cure. */}}
          readinessProbe:
            httpGet: {path: /health, port: metrics, scheme: HTTP}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $settings.resources }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
            {{- include "baton.secretMounts" $secrets | indent 12 }}
      volumes: {{- include "baton.secretVolumes" $secrets | indent 8 }}
  volumeClaimTemplates:
    {{- /* These cannot change, so they do not follow commonLabels. */}}
    - metadata:
        name: data
        {{- with $settings.storageLabels }}
        labels: {{ toJson . }}
        {{- end }}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $settings.storageClassName }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources: {requests: {storage: {{ $settings.storage | quote }}}}
---
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" $it | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "baton.selector" $it | nindent 4 }}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
    - {name: metrics, port: 2381}
---
{{ include "baton.disruptionBudget" $it }}
{{- end }}
