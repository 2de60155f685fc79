# Prometheus alert rules for the metrics of gpu-gate-metrics.timer.
groups:
  - name: gpu-gate
    rules:
      - alert: GpuGateNotEnforcing
        expr: gpu_gate_state{state=~"paused|detached|not_set_up"} == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Every GPU on {{ $labels.instance }} is open to everyone ({{ $labels.state }})"
          description: "Run `gpu-gate check` there."
      - alert: GpuGateDaemonDown
        expr: gpu_gate_daemon_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The gpu-gate daemon on {{ $labels.instance }} does not answer"
          description: "The kernel still enforces, but nobody can grant, and HTCondor jobs wait."
      - alert: GpuGateMetricsStale
        expr: time() - node_textfile_mtime_seconds{file=~".*gpu-gate\\.prom"} > 600
        labels:
          severity: warning
        annotations:
          summary: "The gpu-gate metrics of {{ $labels.instance }} are out of date"
          description: "See `systemctl status gpu-gate-metrics.timer`."
      - alert: GpuUsedWithoutRight
        expr: gpu_gate_gpu_user_without_right == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.user }} uses GPU {{ $labels.gpu }} on {{ $labels.instance }} with no right"
          description: "`gpu-gate reclaim` lists the process."
      - alert: GpuUnreachable
        expr: gpu_gate_gpu_unreachable == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The driver cannot reach GPU {{ $labels.gpu }} on {{ $labels.instance }}"
          description: "It may have fallen off the bus. See `nvidia-smi` and the kernel's log."
      - alert: GpuHeldButIdle
        expr: >
          max without (kind, id) (gpu_gate_gpu_holder == 1)
          and ignoring (user) gpu_gate_gpu_idle == 1
        for: 4h
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.user }} has held GPU {{ $labels.gpu }} on {{ $labels.instance }} idle for hours"
          description: "`gpu-gate status` shows the job or the grant."
