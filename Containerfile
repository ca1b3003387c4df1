# docs/deploying.md says how to build and run this.
FROM python:3.11-slim

# The kernels are compiled for this level of processor, so that the image runs on other machines
# than the one that built it. For Arm, build with --build-arg CPU=generic.
ARG CPU=x86-64-v3
ENV NUMBA_CPU_NAME=$CPU NUMBA_CPU_FEATURES="" NUMBA_CACHE_DIR=/opt/sdstream/kernels
ENV PATH=/opt/sdstream/bin:$PATH

COPY . /opt/source
RUN python -m venv /opt/sdstream && pip install --no-cache-dir /opt/source
RUN sdstream warm-up && chmod -R a+rX /opt/sdstream/kernels
RUN install -d -o 10001 -g 0 -m 770 /var/lib/sdstream

# The volume is the only place that is written to, so the root can be read-only.
VOLUME /var/lib/sdstream
ENV SDSTREAM_STATE_DIR=/var/lib/sdstream/state HOME=/var/lib/sdstream TMPDIR=/var/lib/sdstream
ENV SDSTREAM_BIND=ipc:///var/lib/sdstream/socket SDSTREAM_ENDPOINT=ipc:///var/lib/sdstream/socket
USER 10001

ENTRYPOINT ["sdstream"]
CMD ["serve"]
