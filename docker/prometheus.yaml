scrape_configs:
  - job_name: lockstep
    scrape_interval: 5s
    static_configs:
      - targets: ["lockstep:8000"]
