services:
  keepwarm:
    build: .
    ports:
      - "127.0.0.1:8787:8787"
    environment:
      KEEPWARM_TOKEN: ${KEEPWARM_TOKEN:?choose the token that clients will send}
      KEEPWARM_STATE: postgresql://keepwarm@postgres/keepwarm
      KEEPWARM_WORKERS: "2"
      PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    depends_on:
      postgres:
        condition: service_healthy
    restart: unless-stopped
    stop_grace_period: 610s # longer than drain_seconds

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: keepwarm
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    volumes:
      - state:/var/lib/postgresql/data
    healthcheck:
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "keepwarm"]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  state:
