# Three replicas of the vault behind nginx. docs/deployment.md says what to put in .env.
name: gatepost

services:
  gatepost:
    build: { context: .., dockerfile: deploy/Dockerfile }
    deploy: { replicas: 3 }
    restart: unless-stopped
    stop_grace_period: 30s
    environment:
      GATEPOST_DATABASE_URL: postgresql://gatepost:${POSTGRES_PASSWORD:?}@postgres/gatepost
      GATEPOST_REDIS_URL: redis://redis:6379/0
      GATEPOST_KEY: ${GATEPOST_KEY:?}
      GATEPOST_VAULT_ADMIN_KEY: ${GATEPOST_VAULT_ADMIN_KEY:?}
      GATEPOST_PUBLIC_URL: ${GATEPOST_PUBLIC_URL:?}
      GATEPOST_TRUSTED_PROXIES: 172.29.0.200
    volumes: [heads:/data]
    networks: [front, back]
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_started }

  nginx:
    image: nginx:stable
    restart: unless-stopped
    ports: ["443:443"]
    volumes: [./nginx.conf:/etc/nginx/conf.d/default.conf:ro]
    secrets: [tls_cert, tls_key]
    networks:
      front: { ipv4_address: 172.29.0.200 }
    depends_on:
      gatepost: { condition: service_healthy, restart: true }

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: gatepost
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: [database:/var/lib/postgresql/data]
    networks: [back]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, gatepost]
      interval: 2s
      retries: 30

  redis:
    image: redis:7
    restart: unless-stopped
    networks: [back]

networks:
  front:
    ipam: { config: [{ subnet: 172.29.0.0/24 }] }
  back: { internal: true }

volumes:
  database:
  heads:

secrets:
  tls_cert: { file: ./tls-cert.pem }
  tls_key: { file: ./tls-key.pem }
