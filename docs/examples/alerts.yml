# Prometheus rules for a job named "sendbook". Every server reports the whole ledger's metrics, so the rules use max.
groups:
  - name: sendbook
    rules:
      - alert: SendbookDown
        expr: up{job="sendbook"} == 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} or its database is not responding."

      - alert: SendbookHasNoWorker
        expr: max(sendbook_workers) == 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: No worker is running.

      - alert: SendbookQueueIsLate
        expr: max by (channel) (sendbook_queue_lag_seconds) > 600
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "A delivery on {{ $labels.channel }} has been due for {{ $value | humanizeDuration }}."

      - alert: SendbookChannelFails
        expr: >
          max by (channel) (sendbook_recent_failures{party="channel"})
          > 0.05 * max by (channel) (sendbook_recent_attempts)
        labels: { severity: page }
        annotations:
          summary: "Attempts on {{ $labels.channel }} fail because of its credentials, settings or provider."

      - alert: SendbookRefusesRequests
        expr: sum by (instance) (rate(sendbook_http_responses_total{status=~"429|5.."}[5m])) > 0.1
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} is overloaded or failing."

      - alert: SendbookDoctorFindsProblem
        expr: max by (check, subject) (sendbook_finding{severity="problem"})
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.check }} {{ $labels.subject }}: run `sendbook doctor`."

      - alert: SendbookDeliveriesFail
        expr: >
          max by (channel) (sendbook_recent_failed + sendbook_recent_expired)
          > 5 + 0.05 * max by (channel) (sendbook_recent_sent)
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "Deliveries on {{ $labels.channel }} are failing or expiring: run `sendbook dead-letters`."

      - alert: SendbookRefusesReceipts
        expr: sum(rate(sendbook_http_responses_total{route="/receipts/{channel}", status="401"}[15m])) > 0.01
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: Callbacks fail verification. Check the channels' receipt secrets and public_url.
