import os
import uuid
from pathlib import Path

import dask
import pytest

# No client may look for credentials, or for S3, anywhere but on this machine.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="dummy-secret-for-tests",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)


@pytest.fixture(scope="session")
def data():
    """The folder of real WMAP and Planck data."""
    folder = Path(os.environ.get("CUBESEP_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no real data in {folder}: set CUBESEP_TEST_DATA")
    return folder


@pytest.fixture(scope="session", autouse=True)
def whole_reports():
    """A user's run survives a figure that cannot be drawn. A test's must not."""

    def fail(_, error):
        raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cubesep.report.page._failed", fail)
        yield


@pytest.fixture
def no_compute():
    def refuse(*args, **kwargs):
        pytest.fail("Dask computed something")

    return lambda: dask.config.set(scheduler=refuse)


@pytest.fixture(scope="module")
def client():
    """A cluster inside this process, which `cubesep.run` picks up."""
    from dask.distributed import Client

    from tests.helpers import cluster_in_process

    with cluster_in_process() as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(scope="session")
def moto():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        yield os.environ["AWS_ENDPOINT_URL"]
    server.stop()


@pytest.fixture
def bucket(moto):
    import s3fs

    name = f"test-{uuid.uuid4().hex}"
    s3fs.S3FileSystem(use_listings_cache=False).mkdir(name)
    return f"s3://{name}"


@pytest.fixture(params=["folder", "s3"])
def store_url(request, tmp_path):
    return str(tmp_path / "store") if request.param == "folder" else f"{request.getfixturevalue('bucket')}/store"


@pytest.fixture
def synchronous():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture(scope="module")
def seaweedfs(tmp_path_factory):
    """A stack with only its S3 server started, which this process and its children use."""
    import s3fs

    from cubesep.s3 import PatientS3
    from deploy.stack import Stack
    from tests.processes import free_stack_port

    def forget_connections():
        s3fs.S3FileSystem.clear_instance_cache()
        PatientS3.clear_instance_cache()

    with Stack(tmp_path_factory.mktemp("stack"), free_stack_port()) as stack, pytest.MonkeyPatch.context() as patch:
        for name, value in stack.s3_settings.items():
            patch.setenv(name, value)
        stack.start_s3()
        forget_connections()
        yield stack
        forget_connections()
