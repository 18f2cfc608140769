# One image for the client, the scheduler, the workers and JupyterLab. From the checkout's root:
#   docker build --file deploy/Dockerfile --tag cubesep:0.1.0 .
FROM python:3.11.14-slim-bookworm

COPY deploy/requirements.txt /opt/cubesep/
RUN pip install --no-cache-dir --only-binary :all: --no-deps --requirement /opt/cubesep/requirements.txt

COPY pyproject.toml README.md LICENSE /opt/cubesep/source/
COPY cubesep /opt/cubesep/source/cubesep
RUN pip install --no-cache-dir --no-deps /opt/cubesep/source && pip check

COPY deploy/tls.yaml deploy/array-job.sh /opt/cubesep/
COPY notebooks /opt/cubesep/notebooks
RUN useradd --uid 1000 --create-home cubesep && mkdir /home/cubesep/work \
    && cp --recursive /opt/cubesep/notebooks /home/cubesep/work/examples && chown --recursive cubesep /home/cubesep/work
USER 1000
WORKDIR /home/cubesep/work
CMD ["cubesep", "--help"]
