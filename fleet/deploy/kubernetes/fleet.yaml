# Routes to the pods of every Service in this namespace that has the label `fleet-role`: any, prefill or decode.
# First make the Secret that it reads:
#   kubectl create secret generic fleet --from-literal=FLEET_API_KEYS="$(openssl rand -hex 32)"
apiVersion: v1
kind: ConfigMap
metadata:
  name: fleet
data:
  fleet.yaml: |
    host: 0.0.0.0
    coordinator_host: 0.0.0.0  # Beyond loopback, only /health and /metrics are open without the admin token.
    run_dir: /run/fleet/private
    http_workers: 2
    drain_timeout: 60
    log:
      format: json
    cluster:
      kubernetes_selector: fleet-role=any
      kubernetes_prefill_selector: fleet-role=prefill
      kubernetes_decode_selector: fleet-role=decode
---
apiVersion: v1
kind: Service
metadata:
  name: fleet
spec:
  selector:
    app.kubernetes.io/name: fleet
  ports:
    - name: http
      port: 80
      targetPort: http
---
# A StatefulSet, since a node's id belongs to its host name and its state directory.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fleet
spec:
  # For more, also put FLEET_ETCD and FLEET_CLUSTER_SECRET in the Secret, so that they share one coordinator.
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: fleet
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fleet
    spec:
      serviceAccountName: fleet
      enableServiceLinks: false
      terminationGracePeriodSeconds: 80  # the preStop sleep, drain_timeout, and time to exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: fleet
          image: fleet  # as built from the Containerfile
          args: [up]
          env:
            - name: FLEET_CONFIG
              value: /etc/fleet/fleet.yaml
            - name: FLEET_CLUSTER_ADVERTISE
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          envFrom:
            - secretRef:
                name: fleet
          ports:
            - name: http
              containerPort: 8000
            - name: admin
              containerPort: 8001
          # /health fails while no engine is well. That must take the pod out of the Service, and never restart it.
          readinessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 2
          # The supervisor opens this port first of all.
          startupProbe:
            tcpSocket:
              port: admin
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet:
              path: /metrics
              port: admin
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12  # well past hang_timeout, and past the wait for a node id
          lifecycle:
            preStop:
              sleep:
                seconds: 5  # New connections keep coming until every node has seen the pod leave the Service.
          resources:
            requests:
              cpu: "1"
              memory: 512Mi
            limits:
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/fleet, readOnly: true}
            - {name: run, mountPath: /run/fleet}
            - {name: tmp, mountPath: /tmp}
            - {name: state, mountPath: /var/lib/fleet}
      volumes:
        - name: config
          configMap:
            name: fleet
        - name: run
          emptyDir:
            medium: Memory
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 2Gi
