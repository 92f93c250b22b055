# docker compose -f docker/compose.yaml up --build
# Both ports are published on loopback alone. Set LOCKSTEP_API_KEY before you publish 8000 further.
name: lockstep

services:
  lockstep:
    image: lockstep:cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: cpu
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    environment: [HF_TOKEN, LOCKSTEP_API_KEY]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["cache:/home/lockstep/.cache"]
    shm_size: 1g # parallel workers talk through shared memory
    stop_grace_period: 30s # longer than --shutdown-timeout
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

volumes:
  cache:
  metrics:
