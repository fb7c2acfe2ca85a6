# Deploys the flows in flows/ to a work pool named dpca: prefect deploy --all
# The workers run in a checkout of this folder, with dpca installed.
name: dpca
pull: []

definitions:
  one_at_a_time: &one_at_a_time
    limit: 1
    collision_strategy: CANCEL_NEW

deployments:
  - name: nightly
    entrypoint: flows/nightly_append.py:nightly_append
    parameters: {config: configs/nightly.toml}
    schedules: [{cron: "0 2 * * 1-6", timezone: UTC}]
    concurrency_limit: *one_at_a_time
    work_pool: {name: dpca}

  - name: weekly
    entrypoint: flows/periodic_refit.py:periodic_refit
    parameters: {config: configs/nightly.toml}
    schedules: [{cron: "0 2 * * 0", timezone: UTC}]
    concurrency_limit: *one_at_a_time
    work_pool: {name: dpca}

  - name: all
    entrypoint: flows/many_stores.py:many_stores
    parameters: {configs: [configs/array.toml, configs/parquet.toml]}
    concurrency_limit: *one_at_a_time
    work_pool: {name: dpca}
