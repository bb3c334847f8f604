# Prometheus alert rules. Name this file under rule_files.
groups:
  - name: pointsman
    rules:
      - alert: PointsmanNoHealthyWorker
        expr: sum by (job, instance) (pointsman_worker_healthy) == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} has no healthy worker" }
      - alert: PointsmanRequestsFail
        expr: sum by (job) (rate(pointsman_unserved_requests_total{kind="failed"}[5m])) / sum by (job) (rate(pointsman_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $value | humanizePercentage }} of the requests fail" }
      - alert: PointsmanRequestsTurnedAway
        expr: sum by (job) (rate(pointsman_requests_total{status="429"}[5m])) / sum by (job) (rate(pointsman_requests_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $value | humanizePercentage }} of the requests get 429" }
      - alert: PointsmanRequestsRefused
        expr: sum by (job) (rate(pointsman_unserved_requests_total{kind="refused"}[5m])) / sum by (job) (rate(pointsman_requests_total[5m])) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $value | humanizePercentage }} of the requests are refused, by a rule or as bad requests" }
      - alert: PointsmanClientsGiveUp
        expr: sum by (job) (rate(pointsman_unserved_requests_total{kind="abandoned"}[5m])) / sum by (job) (rate(pointsman_requests_total[5m])) > 0.25
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $value | humanizePercentage }} of the requests are given up before any reply" }
      - alert: PointsmanRequestsWait
        expr: max by (job) (pointsman_longest_wait_seconds) > 30
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Requests wait up to {{ $value | humanizeDuration }} in the gateway" }
      - alert: PointsmanModelHasNoWorker
        expr: sum by (job, model) (rate(pointsman_model_requests_total[2m])) > 0 and max by (job, model) (pointsman_model_workers) == 0
        for: 10m
        labels: { severity: critical }
        annotations: { summary: "The model {{ $labels.model }} gets requests and has no worker" }
      - alert: PointsmanBudgetNearlySpent
        expr: max by (job, tenant) (pointsman_tenant_budget_used_ratio{limit="tokens_per_day"}) > 0.9
        for: 5m
        labels: { severity: info }
        annotations: { summary: "{{ $labels.tenant }} has used {{ $value | humanizePercentage }} of its tokens for a day" }
      - alert: PointsmanStreamsBreak
        expr: sum by (job) (rate(pointsman_continued_streams_total[5m])) / sum by (job) (rate(pointsman_requests_total[5m])) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $value | humanizePercentage }} of the requests break in mid-stream and are continued" }
      - alert: PointsmanWorkerSilent
        expr: max by (job, worker) (pointsman_worker_silent_seconds) > 60
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.worker }} passes its probes, and has sent nothing for {{ $value | humanizeDuration }}" }
      - alert: PointsmanWorkerFailsRequests
        expr: sum by (job, worker) (rate(pointsman_worker_failed_tries_total[5m])) / sum by (job, worker) (rate(pointsman_worker_requests_total[5m])) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.worker }} fails {{ $value | humanizePercentage }} of its requests" }
      - alert: PointsmanWorkerDown
        expr: max by (job, worker) (pointsman_worker_healthy) == 0 unless max by (job, worker) (pointsman_worker_draining) == 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.worker }} is down or stale, or its breaker is open" }
      - alert: PointsmanPolicyFaults
        expr: sum by (job, policy) (rate(pointsman_policy_faults_total[5m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "The policy {{ $labels.policy }} faults, so its rule is being skipped" }
      - alert: PointsmanPolicyNotLive
        expr: pointsman_policy_info{state=~"fell_back|backed_off"} == 1
        for: 1m
        labels: { severity: warning }
        annotations: { summary: "The policy of {{ $labels.scope }} kept faulting, and is {{ $labels.state }}" }
      - alert: PointsmanFilterBackedOff
        expr: max_over_time(pointsman_filter_backed_off[1m]) == 1
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "The filter {{ $labels.filter }} of {{ $labels.scope }} faults on every request" }
      - alert: PointsmanReplicasDisagree
        expr: max by (job) (pointsman_policy_revision) != min by (job) (pointsman_policy_revision)
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "The replicas run different revisions of their policies and filters" }
