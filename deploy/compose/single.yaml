# One node: TENSOROPS_API_KEYS=... docker compose -f deploy/compose/single.yaml up
name: tensorops
services:
  tensorops:
    build: { context: ../.., dockerfile: deploy/Dockerfile }
    image: tensorops:0.1.0
    environment:
      TENSOROPS_API_KEYS: ${TENSOROPS_API_KEYS:?set a comma-separated list of keys}
    ports: ["8000:8000"]
    volumes: [data:/data]
    tmpfs: [/tmp]
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    stop_grace_period: 35s
    restart: unless-stopped
volumes:
  data:
