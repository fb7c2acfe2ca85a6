# Deploys the flows in flows/ to a work pool named dpca: prefect deploy --all
# Start each worker in a checkout of this folder, with dpca installed.
name: dpca

# Stay in the worker's folder. With no step here, Prefect may record the deployer's.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

definitions:
  pool: &pool
    name: dpca
    job_variables: {working_dir: .}  # or a process worker would start each run in an empty folder
  one_at_a_time: &one_at_a_time
    limit: 1
    collision_strategy: CANCEL_NEW

deployments:
  - name: nightly
    entrypoint: flows/nightly_append.py:nightly_append
    parameters: {config: configs/nightly.toml}
    schedules: [{cron: "0 2 * * 1-6", timezone: UTC}]
    concurrency_limit: *one_at_a_time
    work_pool: *pool

  - name: weekly
    entrypoint: flows/periodic_refit.py:periodic_refit
    parameters: {config: configs/nightly.toml}
    schedules: [{cron: "0 2 * * 0", timezone: UTC}]
    concurrency_limit: *one_at_a_time
    work_pool: *pool

  - name: lakehouse
    entrypoint: flows/nightly_lakehouse.py:nightly_lakehouse
    parameters: {config: configs/lakehouse.toml}
    schedules: [{cron: "0 3 * * *", timezone: UTC}]
    concurrency_limit: *one_at_a_time
    work_pool: *pool

  - name: all
    entrypoint: flows/many_stores.py:many_stores
    parameters: {configs: [configs/array.toml, configs/parquet.toml]}
    concurrency_limit: *one_at_a_time
    work_pool: *pool
