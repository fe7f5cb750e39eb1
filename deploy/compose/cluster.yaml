# Two replicas and two job workers that share PostgreSQL, an object store and a Dask cluster:
#   mkdir deploy/compose/keys && tensorops keys add NAME --namespace NS --keys-file deploy/compose/keys/keys.json
#   tensorops keys limit NS --allow-root s3://tensorops/data/NS --keys-file deploy/compose/keys/keys.json
#   chmod 644 deploy/compose/keys/keys.json   # It holds only hashes, and the containers run as another user.
#   POSTGRES_PASSWORD=... S3_SECRET=... docker compose -f deploy/compose/cluster.yaml up
# The jobs of the namespace `default` may use all of s3://tensorops/data. Either replica may answer any call.
name: tensorops-cluster

x-environment: &environment
  TENSOROPS_KEYS_FILE: /keys/keys.json
  TENSOROPS_SHARED_STORE: "true"
  TENSOROPS_DATABASE_URL: postgresql://tensorops@postgres/tensorops
  TENSOROPS_OBJECT_STORE: s3://tensorops/jobs
  TENSOROPS_ALLOW_ROOT: s3://tensorops/data
  TENSOROPS_DASK_SCHEDULER: tcp://dask-scheduler:8786
  PGPASSWORD: ${POSTGRES_PASSWORD:?set a password}
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ACCESS_KEY_ID: tensorops
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set a secret}

x-tensorops: &tensorops
  image: tensorops:0.1.0
  environment: *environment
  tmpfs: [/tmp]
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  stop_grace_period: 35s
  restart: unless-stopped
  depends_on:
    postgres: { condition: service_healthy }
    bucket: { condition: service_completed_successfully }

x-not-a-server: &not-a-server
  <<: *tensorops
  healthcheck: { disable: true }

services:
  replica-a:
    <<: *tensorops
    build: { context: ../.., dockerfile: deploy/Dockerfile }
    ports: ["8000:8000"]
    volumes: [replica-a:/data, ./keys:/keys:ro]
  replica-b:
    <<: *tensorops
    ports: ["8001:8000"]
    volumes: [replica-b:/data, ./keys:/keys:ro]
  worker:
    <<: *not-a-server
    command: [worker]
    deploy: { replicas: 2 }

  # Dask runs whatever it is sent, so its ports are never published.
  dask-scheduler:
    <<: *not-a-server
    entrypoint: [dask, scheduler, --no-dashboard]
  dask-worker:
    <<: *not-a-server
    entrypoint: [dask, worker, "tcp://dask-scheduler:8786", --no-dashboard]
    deploy: { replicas: 2 }

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: tensorops
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck: { test: [CMD, pg_isready, -h, 127.0.0.1, -U, tensorops], interval: 2s, retries: 30 }
    restart: unless-stopped
  s3:
    image: chrislusf/seaweedfs:4.18
    command: [server, -s3, -dir=/data]
    environment:
      AWS_ACCESS_KEY_ID: tensorops
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET}
    ports: ["127.0.0.1:8333:8333"]
    volumes: [s3:/data]
    restart: unless-stopped
  bucket:
    <<: *not-a-server
    entrypoint: [python, -c, "import s3fs; fs = s3fs.S3FileSystem(); fs.exists('tensorops') or fs.mkdir('tensorops')"]
    depends_on: [s3]
    restart: on-failure

volumes:
  replica-a:
  replica-b:
  postgres:
  s3:
