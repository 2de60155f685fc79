# For `promtool test rules`: two hosts with two GPUs each. Host b reboots in the second hour.
rule_files:
  - ../config/alerts.yml
tests:
  - interval: 1m
    input_series:
      - { series: 'gpu_gate_gpus{instance="a"}', values: 2x300 }
      - { series: 'gpu_gate_gpus{instance="b"}', values: 2x300 }
      - { series: 'gpu_gate_waiters{instance="a"}', values: 3x300 }
      - { series: 'gpu_gate_waiters{instance="b"}', values: 1x300 }
      - { series: 'gpu_gate_gpu_idle{instance="a",gpu="0"}', values: 1x300 }
      - { series: 'gpu_gate_gpu_idle{instance="b",gpu="0"}', values: 0x300 }
      - { series: 'gpu_gate_gpu_drained{instance="a",gpu="1"}', values: 1x300 }
      - { series: 'gpu_gate_gpu_drained{instance="b",gpu="1"}', values: 0x300 }
      - { series: 'gpu_gate_gpu_unreachable{instance="a",gpu="1"}', values: 0x300 }
      - { series: 'gpu_gate_gpu_unreachable{instance="b",gpu="1"}', values: 1x300 }
      - series: 'gpu_gate_gpu_holder{instance="a",gpu="0",kind="slurm",id="7",user="alice"}'
        values: 1x300
      - series: 'gpu_gate_gpu_holder{instance="a",gpu="0",kind="grant",id="1",user="bob"}'
        values: 0x300
      - series: 'gpu_gate_gpu_holder{instance="b",gpu="0",kind="run",id="2",user="alice"}'
        values: 1x300
      - series: 'gpu_gate_gpu_user_without_right{instance="a",gpu="0",user="bob"}'
        values: 1x300
      - series: 'gpu_gate_gpu_seconds_total{instance="a",user="alice"}'
        values: 0+60x120 7200x180
      - series: 'gpu_gate_gpu_seconds_total{instance="b",user="alice"}'
        values: 0+60x60 0+60x60 3600x179
    alert_rule_test:
      - eval_time: 20m
        alertname: GpuUsedWithoutRight
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, gpu: "0", user: bob }
            exp_annotations:
              summary: bob uses GPU 0 on a with no right
              description: "`gpu-gate reclaim` lists the process."
      - eval_time: 3h
        alertname: GpuHeldButIdle
      - eval_time: 5h
        alertname: GpuHeldButIdle
        exp_alerts:
          - exp_labels: { severity: info, instance: a, gpu: "0", user: alice }
            exp_annotations:
              summary: alice has held GPU 0 on a idle for hours
              description: "`gpu-gate status` shows the job or the grant."
    promql_expr_test:
      - expr: round(sum by (user) (increase(gpu_gate_gpu_seconds_total[30d])) / 3600)
        eval_time: 5h
        exp_samples: [{ labels: '{user="alice"}', value: 4 }]
      - expr: count(max by (instance, gpu) (gpu_gate_gpu_holder) == 1) / sum(gpu_gate_gpus)
        eval_time: 5h
        exp_samples: [{ labels: "{}", value: 0.5 }]
      - expr: count by (user) (gpu_gate_gpu_holder == 1 and on (instance, gpu) gpu_gate_gpu_idle == 1)
        eval_time: 5h
        exp_samples: [{ labels: '{user="alice"}', value: 1 }]
      - expr: sum(gpu_gate_waiters)
        eval_time: 5h
        exp_samples: [{ labels: "{}", value: 4 }]
      - expr: count by (instance) (gpu_gate_gpu_drained == 1 or gpu_gate_gpu_unreachable == 1)
        eval_time: 5h
        exp_samples:
          - { labels: '{instance="a"}', value: 1 }
          - { labels: '{instance="b"}', value: 1 }
