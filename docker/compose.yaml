# The service on this node's AMD GPUs, with Prometheus and Grafana. Ports are published on loopback only.
name: hipserve

services:
  hipserve:
    image: hipserve:rocm
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      HIPSERVE_TOKEN: ${HIPSERVE_TOKEN:?set it to NAME:SECRET}
    ports: ["127.0.0.1:8000:8000"]
    devices: [/dev/kfd, /dev/dri]
    group_add: ["${GPU_GID:-video}"] # the host's group of those files: stat -c %g /dev/kfd
    volumes: ["cache:/var/cache/hipserve"]
    read_only: true
    tmpfs: [/tmp]
    shm_size: 1gb
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 35s # longer than --shutdown-timeout
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    environment: # anyone who reaches the port may look, and nobody may log in
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/hipserve.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/dashboard.json:/etc/grafana/hipserve.json:ro
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
    restart: unless-stopped

volumes:
  cache:
  metrics:
