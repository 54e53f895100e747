"""A real Slurm cluster of two nodes, and an S3 server. It needs root, and Debian's slurm-wlm, munge and iproute2.

The controller and each node have a network namespace and a host name of their own, and reach nothing but each other.
"""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import stores
from harness import BIN, ROOT, TEST_FOLDERS, Job

HOSTS = {"head": "10.77.0.1", "node08": "10.77.0.8", "node09": "10.77.0.9"}
CONFIG = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
NodeName=node[08-09] CPUs=8 RealMemory=40000
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "GLOO_"))}
        self.env |= stores.environment(5000) | {"AWS_ENDPOINT_URL": "http://head:5000", "NO_PROXY": "head"}
        self.env |= {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *TEST_FOLDERS])),
            "XDG_CACHE_HOME": str(folder / "cache"),
        }

    def namespace(self, host):
        return f"acctrain-{os.getpid()}-{host}"

    def on(self, host, *words):
        """The command that runs `words` on a host, whose cache folder no other sees."""
        script = """hostname "$1" && mount --bind "$2/hosts" /etc/hosts && mount --bind "$2/cache-$1" "$2/cache"
            shift 2 && exec "$@" """
        apart = "ip", "netns", "exec", self.namespace(host), "unshare", "--uts", "--mount"
        return [*map(str, [*apart, "sh", "-ec", script, "sh", host, self.folder, *words])]

    def run(self, *words, ok=True, **env):
        done = subprocess.run(
            self.on("head", *words), env=self.env | env, cwd=self.folder, capture_output=True, text=True, timeout=280
        )
        assert (done.returncode == 0) == ok, done.stdout + done.stderr
        return done.stdout + done.stderr

    def wait_for_jobs(self):
        while self.run("squeue", "-h"):
            time.sleep(2)

    def logs(self):
        return "\n".join(path.read_text() for path in sorted(self.folder.glob("slurm-*.out")))


def _ip(namespace, *words):
    subprocess.run(["ip", "-n", namespace, *words], check=True)


@contextmanager
def cluster(folder):
    made, head = Cluster(folder), Cluster(folder).namespace("head")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # It goes unused, but slurmd would look for one.
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {host}\n" for host, ip in HOSTS.items()))
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "key").chmod(0o600)
    for name in ("cache", *HOSTS, *(f"cache-{host}" for host in HOSTS)):
        (folder / name).mkdir()
    with ExitStack() as stack:
        for host, address in HOSTS.items():
            subprocess.run(["ip", "netns", "add", own := made.namespace(host)], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", own])
            if own == head:
                _ip(head, "link", "add", "eth0", "type", "bridge")
            else:
                _ip(head, "link", "add", host, "up", "master", "eth0", "type", "veth", "peer", "eth0", "netns", own)
            _ip(own, "address", "add", f"{address}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                _ip(own, "link", "set", interface, "up")

        def start(host, *words):
            return stack.enter_context(Job(*made.on(host, *words), env=made.env))

        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munge = start("head", "munged", "-F", "--force", *(f"--{key}={folder / name}" for key, name in files.items()))
        munge.until((folder / "munge.socket").exists)
        store = start("head", sys.executable, "-m", "moto.server", "-H", HOSTS["head"], "-p", 5000)
        start("head", "slurmctld", "-D")
        nodes = [start(node, "slurmd", "-D") for node in ("node08", "node09")]
        store.until(lambda: "Running on" in store.output)
        made.run(sys.executable, "-c", "import s3fs; s3fs.S3FileSystem().mkdir('bucket')")
        nodes[0].until(lambda: made.run("sinfo", "-h", "-o", "%D %t").split() == ["2", "idle"])
        yield made
