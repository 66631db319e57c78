# A worker image for Dataflow, or for Flink with Docker or a worker pool. From the checkout's root:
#
#   docker build -f docker/Dockerfile -t REGISTRY/packmix-worker .
#
# Python's minor version and Beam's version must be the launcher's.
ARG PYTHON_VERSION=3.11
ARG BEAM_VERSION=2.78.0
FROM apache/beam_python${PYTHON_VERSION}_sdk:${BEAM_VERSION}

# The extras that jobs need on workers: tft for a preprocessing_fn, tfrecord for that format.
ARG EXTRAS=dataflow

# The launcher still stages its own copy of packmix. With the libraries already here at the same
# versions, a worker installs that copy without a package index. Beam's entry point is inherited.
COPY . /tmp/packmix
RUN pip install --no-cache-dir --constraint /tmp/packmix/requirements/lock.txt \
        "/tmp/packmix[${EXTRAS}]" \
    && rm -rf /tmp/packmix
