# Prometheus alert rules. They expect the coordinator's port to be scraped by a job named "fleet".
groups:
  - name: fleet
    rules:
      - alert: FleetUnreachable
        expr: up{job="fleet"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.instance }}."
          description: "Frontends serve without the coordinator. `fleetctl status` shows whether more is down."
      - alert: FleetNotReady
        expr: fleet_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot serve."
          description: "`fleetctl status` says what is missing."
      - alert: FleetRequestsFailing
        expr: |
          sum by (instance, model) (rate(fleet_requests_total{status=~"5.."}[5m]))
            / sum by (instance, model) (rate(fleet_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} end in a 5xx."
      - alert: FleetStreamsCut
        expr: |
          sum by (instance, model) (rate(fleet_cut_streams_total[5m]))
            / sum by (instance, model) (rate(fleet_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the replies of {{ $labels.model }} break off and cannot be resumed."
      - alert: FleetModelDown
        expr: fleet_model_state{state=~"unavailable|failed"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} is {{ $labels.state }}."
          description: "`fleetctl models` gives the cause."
      - alert: FleetWorkerUnhealthy
        expr: fleet_worker_state{state="unhealthy"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} is unhealthy."
          description: "`fleetctl workers list` gives the cause."
      - alert: FleetWorkerNotStarting
        expr: fleet_worker_state{state="starting"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} has been starting for half an hour."
          description: "`fleetctl workers list` gives the cause."
      - alert: FleetProcessCrashLooping
        expr: increase(fleet_process_restarts_total[10m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} keeps failing."
          description: "`fleetctl status` shows its last output."
      - alert: FleetSheddingLoad
        expr: sum by (instance) (rate(fleet_admission_rejections_total{reason=~"queue_.*"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests get 429 because the fleet is at its limits."
          description: "Add workers, or raise `limits`."
      - alert: FleetRoutingWithoutCoordinator
        expr: rate(fleet_local_selections_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Frontends choose workers on their own, with no cache knowledge and only approximate limits."
      - alert: FleetPrefillFallingBack
        expr: rate(fleet_prefills_total{mode="fallback"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Decode workers of {{ $labels.model }} do their own prefill for want of a prefill worker."
      - alert: FleetEventLoopLagging
        expr: avg_over_time(fleet_event_loop_lag_seconds{role=~"frontend|coordinator|proxy"}[5m]) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.role }} {{ $labels.slot }} is short of CPU."
          description: "For frontends, `fleetctl scale` adds more."
      - alert: FleetClusterDegraded
        expr: fleet_cluster_degraded == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is cut off from etcd or from its leader, and serves on what it last knew."
      - alert: FleetMisconfigured
        expr: fleet_warnings > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "`fleetctl status` lists warnings for {{ $labels.instance }}."
