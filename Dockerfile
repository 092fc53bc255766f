FROM python:3.13-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python -m venv /opt/keepwarm && /opt/keepwarm/bin/pip install --no-cache-dir '.[otel,postgres]'

FROM python:3.13-slim
COPY --from=build /opt/keepwarm /opt/keepwarm
RUN useradd --uid 10001 --create-home keepwarm && install -d -o keepwarm -m 700 /data
USER 10001
WORKDIR /data
VOLUME /data
# It listens beyond loopback, so it will not start without KEEPWARM_TOKEN.
ENV PATH=/opt/keepwarm/bin:$PATH KEEPWARM_HOST=0.0.0.0 KEEPWARM_STATE=/data/state.db KEEPWARM_LOG_FORMAT=json
EXPOSE 8787
HEALTHCHECK --timeout=10s CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8787); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["keepwarm"]
CMD ["serve"]
