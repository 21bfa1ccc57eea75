# A Ray cluster on a few Linux machines of your own, over SSH. All of them run trials.
# Fill in the REPLACE_ values, run `make wheel`, then `ray up deploy/lab.yaml`. See docs/clusters.md.
cluster_name: cdcls-lab

provider:
  type: local
  head_ip: REPLACE_WITH_HEAD
  worker_ips: [REPLACE_WITH_WORKERS]

auth:
  ssh_user: REPLACE_WITH_USER
  ssh_private_key: REPLACE_WITH_KEY_FILE  # without a passphrase. It is copied to the head, which starts the workers

file_mounts:
  ~/cdcls/dist: ./dist

# All of it goes into ~/cdcls, but for one line of ~/.bashrc that puts `ray` and `cdcls` on the PATH.
setup_commands:
  - ~/cdcls/venv/bin/python -m pip --version || python3 -m venv ~/cdcls/venv  # the same Python on every machine
  - bash ~/cdcls/dist/install.sh ~/cdcls/venv/bin/python
  - mkdir -p ~/cdcls/bin && ln -sf ~/cdcls/venv/bin/{ray,cdcls} ~/cdcls/bin
  - grep -qs cdcls/bin ~/.bashrc || printf '\n%s\n' 'export PATH=~/cdcls/bin:$PATH' >>~/.bashrc

# `ray up` sets PYTHONWARNINGS to hide all warnings, which the trials would inherit.
head_start_ray_commands:
  - ray stop
  # Ray's second autoscaler, which is its default, never starts the workers of this provider.
  - >-
    PYTHONWARNINGS= RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
    ray start --head --port=6379 --include-dashboard=false --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - PYTHONWARNINGS= ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
