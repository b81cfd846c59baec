import json
import re

import pytest

import shardtool
from shardtool.core.arguments import Topology
from shardtool.schedule.places import Placer
from shardtool.schedule.ranks import RankArguments
from tests.adapters.job import Job
from tests.support.cluster import Cluster, real
from tests.support.command_line import invoke
from tests.support.data import flat, id_of, ids_of, make_source

# Each gives the variables of one process of 2 nodes x 2 ranks.
RANKED = {
    "torchrun": "RANK={rank} WORLD_SIZE=4 LOCAL_RANK={local} LOCAL_WORLD_SIZE=2 GROUP_RANK={node} GROUP_WORLD_SIZE=2",
    "srun": "SLURM_PROCID={rank} SLURM_NTASKS=4 SLURM_LOCALID={local} SLURM_NODEID={node} SLURM_STEP_NUM_NODES=2 "
    "SLURM_STEP_TASKS_PER_NODE=2(x2)",
    "srun, cyclic": "SLURM_PROCID={cyclic} SLURM_NTASKS=4 SLURM_LOCALID={local} SLURM_NODEID={node} "
    "SLURM_STEP_NUM_NODES=2 SLURM_STEP_TASKS_PER_NODE=2,2",
    "srun torchrun": "SLURM_PROCID={node} SLURM_NTASKS=2 SLURM_LOCALID=0 SLURM_NODEID={other} SLURM_STEP_NUM_NODES=2 "
    "SLURM_STEP_TASKS_PER_NODE=1(x2) RANK={rank} WORLD_SIZE=4 LOCAL_RANK={local} LOCAL_WORLD_SIZE=2 GROUP_RANK={node}",
    "Open MPI": "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK={local} "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_COMM_WORLD_NODE_RANK={local}",
    "MPICH": "PMI_RANK={rank} PMI_SIZE=4 MPI_LOCALRANKID={local} MPI_LOCALNRANKS=2",
    "Lightning": "WORLD_SIZE=4 LOCAL_RANK={local} NODE_RANK={node}",
    "Ray Train": "RANK={rank} WORLD_SIZE=4 LOCAL_RANK={local} LOCAL_WORLD_SIZE=2 NODE_RANK={node}",
    "SageMaker with MPI": 'SM_HOSTS=["algo-10","algo-2"] SM_CURRENT_HOST={host} OMPI_COMM_WORLD_RANK={cyclic} '
    "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK={local} OMPI_COMM_WORLD_LOCAL_SIZE=2",
    "SageMaker with MPI, which copies the first host's name": 'SM_HOSTS=["algo-10","algo-2"] SM_CURRENT_HOST=algo-10 '
    "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK={local} "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2",
    "JobSet with a Job for each node": "JOB_COMPLETION_INDEX=0 RANK={rank} WORLD_SIZE=4 LOCAL_RANK={local}",
    "DeepSpeed": "RANK={cyclic} WORLD_SIZE=4 LOCAL_RANK={local} LOCAL_SIZE=2 CROSS_RANK={node} CROSS_SIZE=2",
    "spawned by hand": "RANK={rank} WORLD_SIZE=4",
}
NODES_ONLY = {
    "Kubernetes": "JOB_COMPLETION_INDEX={node}",
    "SageMaker": 'SM_HOSTS=["algo-10","algo-2"] SM_CURRENT_HOST={host}',
    "Kubeflow, elastic": "PET_NODE_RANK={node} PET_NNODES=2:4",
    "a SLURM batch script": "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_LOCALID=0 SLURM_NODEID={node}",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launchers")
    make_source(folder / "raw", [61], "jsonl")
    return Cluster(shardtool.reshard(folder / "raw", folder / "even", nodes=2, ranks_per_node=2).manifest, folder)


@pytest.fixture
def launch(monkeypatch):
    def set_variables(template, node=0, local=0):
        host = ("algo-10", "algo-2")[node]
        text = template.format(
            node=node, local=local, rank=2 * node + local, cyclic=node + 2 * local, other=1 - node, host=host
        )
        for pair in text.split():
            monkeypatch.setenv(*pair.split("=", 1))

    return set_variables


def reader_on(cluster, node, /, **options):
    return shardtool.Reader(cluster.manifest, local=cluster.folders[node], batch_size=4, **options)


@pytest.mark.parametrize("launcher", RANKED)
def test_each_process_reads_its_own_partition_although_the_variables_come_late(cluster, launch, launcher):
    for rank, expected in enumerate(cluster.readers(4)):
        reader = reader_on(cluster, rank // 2)
        launch(RANKED[launcher], *divmod(rank, 2))
        assert ids_of(reader) == ids_of(expected)


@pytest.mark.parametrize("launcher", [*RANKED, *NODES_ONLY])
def test_stage_finds_its_node(cluster, launch, launcher):
    for node in (0, 1):
        launch({**RANKED, **NODES_ONLY}[launcher], node)
        staged = shardtool.stage(cluster.manifest, to=cluster.folders[node])
        assert (staged.node, staged.fetched_bytes) == (node, 0)


@pytest.mark.parametrize("variables", ["", *NODES_ONLY.values()])
def test_an_unknown_rank_never_becomes_rank_zero(cluster, launch, variables):
    launch(variables)
    with pytest.raises(shardtool.Error, match="no launcher says which rank this is"):
        len(reader_on(cluster, 0))


def test_stage_asks_for_the_node_when_nothing_tells_it(cluster, tmp_path):
    with pytest.raises(shardtool.Error, match="Pass --node 0 to 1"):
        shardtool.stage(cluster.manifest, to=tmp_path)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("LOCAL_RANK=x WORLD_SIZE=4", "LOCAL_RANK is 'x'"),
        (RANKED["torchrun"] + " GROUP_WORLD_SIZE=3 WORLD_SIZE=6", "plan --from .* --nodes 3 --ranks-per-node 2"),
        (RANKED["torchrun"] + " GROUP_WORLD_SIZE=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4", "--nodes 1 --ranks-per-node 4"),
        (RANKED["Ray Train"] + " WORLD_SIZE=6", "plan --from .* --nodes 3 --ranks-per-node 2"),
        (RANKED["srun"] + " SLURM_STEP_TASKS_PER_NODE=3,1", "plan --from .* --nodes 2 --ranks-per-node 3,1"),
        (RANKED["MPICH"] + " MPI_LOCALNRANKS=4", "plan --from .* --nodes 1 --ranks-per-node 4"),
        (RANKED["Open MPI"] + " OMPI_COMM_WORLD_RANK=1", "did not number its ranks node by node"),
        ("WORLD_SIZE=3 LOCAL_RANK=0 NODE_RANK=0", "plan --from"),
        (RANKED["DeepSpeed"] + " LOCAL_SIZE=4 CROSS_SIZE=1", "plan --from .* --nodes 1 --ranks-per-node 4"),
        (RANKED["srun"] + " RANK=0 WORLD_SIZE=8", "SLURM says that this is rank 0 of 4, but .* rank 0 of 8.*rank="),
        (RANKED["Open MPI"] + " RANK=0 WORLD_SIZE=2 LOCAL_RANK=0", "rank 0 of 2, but Open MPI says .* rank 0 of 4"),
        ("RANK=1 WORLD_SIZE=4 PET_NODE_RANK=1 PET_NNODES=2", "belongs to node 0, but the launcher says .* node 1"),
    ],
)
def test_a_launch_that_does_not_fit_is_refused(cluster, launch, variables, message):
    launch(variables)
    with pytest.raises(shardtool.Error, match=message):
        len(reader_on(cluster, 0))


def test_a_node_that_is_not_staged_gets_the_command(cluster, launch):
    launch(RANKED["torchrun"], node=1)
    command = f"shardtool stage {cluster.manifest} --to {cluster.folders[0]} --node 1"
    with pytest.raises(shardtool.Error, match=f'Node 0 is.*pass node="staged".*{re.escape(command)}'):
        len(reader_on(cluster, 0))


def test_staged_means_the_node_in_the_folder_whatever_the_launcher_says(cluster, launch):
    launch(RANKED["torchrun"], node=0, local=1)
    assert ids_of(reader_on(cluster, 1, node="staged")) == ids_of(cluster.readers(4)[3])
    assert shardtool.stage(cluster.manifest, to=cluster.folders[1], node="staged").node == 1


@pytest.mark.parametrize("nodes", [[], [0, 1]])
def test_staged_needs_exactly_one_node(cluster, tmp_path, nodes):
    for node in nodes:
        shardtool.stage(cluster.manifest, to=tmp_path, node=node)
    with pytest.raises(shardtool.Error, match="exactly one node"):
        len(shardtool.Reader(cluster.manifest, local=tmp_path, batch_size=4, node="staged", local_rank=0))


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_ranks_per_node_may_differ_from_the_plan(cluster, launch, ranks):
    samples = []
    for node in (0, 1):
        for local in range(ranks):
            launch(f"LOCAL_RANK={{local}} NODE_RANK={{node}} WORLD_SIZE={2 * ranks}", node, local)
            samples += real(reader_on(cluster, node, remainder="mask"))
    assert sorted(map(id_of, samples)) == list(range(61))


def test_keep_refuses_other_ranks_than_were_planned(cluster):
    with pytest.raises(shardtool.Error, match=r'remainder="keep".*plan --from .* --nodes 2 --ranks-per-node 1'):
        len(cluster.readers(4, [1, 1], remainder="keep")[0])


def test_unequal_nodes_scale_only_by_a_factor_that_suits_all(tmp_path):
    make_source(tmp_path / "raw", [60], "jsonl")
    cluster = Cluster(shardtool.reshard(tmp_path / "raw", tmp_path / "even", ranks_per_node="4,2").manifest, tmp_path)
    assert [node["ranks"] for node in json.loads((tmp_path / "even/manifest.json").read_text())["nodes"]] == [4, 2]
    assert sorted(flat(flat(map(ids_of, cluster.readers(2, [2, 1]))))) == list(range(60))
    with pytest.raises(shardtool.Error, match="a fraction of a rank"):
        len(cluster.readers(2, [3, 1])[0])


@pytest.mark.parametrize("node_is_in", ["PET_NNODES=2 PET_NODE_RANK", "NODE_RANK", "JOB_COMPLETION_INDEX"])
def test_stage_is_not_misled_by_a_rank_that_counts_pods(cluster, launch, node_is_in):
    for node in (0, 1):
        launch(f"RANK={{node}} WORLD_SIZE=4 {node_is_in}={{node}}", node)
        assert shardtool.stage(cluster.manifest, to=cluster.folders[node]).node == node


@pytest.mark.parametrize("nodes", [3, 4, 5])
@pytest.mark.parametrize("platform", ["SageMaker", "JobSet"])
def test_a_platform_that_repeats_its_numbers_gives_way_to_the_rank(monkeypatch, platform, nodes):
    placer = Placer(Topology((2,) * nodes), "manifest.json", list)
    for rank in range(2 * nodes):
        variables = {"RANK": rank, "WORLD_SIZE": 2 * nodes, "JOB_COMPLETION_INDEX": rank // 2 % 2}
        if platform == "SageMaker":
            ranks = {"RANK": rank, "SIZE": 2 * nodes, "LOCAL_RANK": rank % 2, "LOCAL_SIZE": 2}
            variables = {f"OMPI_COMM_WORLD_{name}": value for name, value in ranks.items()}
            variables |= {"SM_HOSTS": json.dumps([f"algo-{n}" for n in range(nodes)]), "SM_CURRENT_HOST": "algo-0"}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        assert (placer.node(RankArguments()), placer.place(RankArguments()).rank) == (rank // 2, rank)


def test_a_torchrun_for_each_task_is_a_job_of_its_own(tmp_path, launch):
    job = Job.create(tmp_path)
    launch(RANKED["srun"] + " TORCHELASTIC_RUN_ID=a RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=0")
    assert ids_of(job.reader()) == job.expected(1, epochs=1, node=0, ranks_per_node=2)


class TestRankAndWorldSize:
    @pytest.mark.parametrize("ranks", [1, 2, 3])
    def test_they_give_the_node_and_the_batches_whatever_the_launcher_says(self, cluster, launch, ranks):
        launch("LOCAL_RANK=x RANK=7 WORLD_SIZE=9 NODE_RANK=5")
        for rank, expected in enumerate(cluster.readers(4, [ranks, ranks])):
            given, node = {"rank": rank, "world_size": 2 * ranks}, rank // ranks
            assert shardtool.stage(cluster.manifest, to=cluster.folders[node], **given).node == node
            assert ids_of(reader_on(cluster, node, **given)) == ids_of(expected)

    def test_unequal_nodes(self, tmp_path):
        make_source(tmp_path / "raw", [60], "jsonl")
        manifest = shardtool.reshard(tmp_path / "raw", tmp_path / "even", ranks_per_node="4,2").manifest
        nodes = [shardtool.stage(manifest, to=tmp_path / "all", rank=rank, world_size=3).node for rank in range(3)]
        assert nodes == [0, 0, 1]

    def test_the_command_line_takes_them(self, cluster):
        staged = invoke("stage", cluster.manifest, "--to", cluster.folders[1], "--rank", 2, "--world-size", 4, "--json")
        assert json.loads(staged.stdout)["node"] == 1

    def test_a_machine_may_keep_the_node_that_it_has_staged(self, cluster):
        reader = reader_on(cluster, 1, rank=1, world_size=4, node="staged")
        assert ids_of(reader) == ids_of(cluster.readers(4)[3])

    @pytest.mark.parametrize(
        ("given", "message"),
        [
            ({"rank": 0}, "go together"),
            ({"world_size": 4}, "go together"),
            ({"rank": 4, "world_size": 4}, "rank must be 0 to 3"),
            ({"rank": -1, "world_size": 4}, "at least 0"),
            ({"rank": 0, "world_size": 4, "local_rank": 0}, "but not both"),
            ({"rank": 0, "world_size": 4, "node": 1}, "belongs to node 0"),
            ({"rank": 0, "world_size": 3}, "cannot share a world_size of 3.*--nodes 1 --ranks-per-node 3"),
        ],
    )
    def test_what_does_not_fit_is_refused(self, cluster, given, message):
        with pytest.raises(shardtool.Error, match=message):
            len(reader_on(cluster, 0, **given))

    def test_aligned_parties_that_a_launcher_takes_for_ranks_are_refused(self, tmp_path, launch):
        make_source(tmp_path / "raw", [20], "jsonl")
        shardtool.reshard(tmp_path / "raw", tmp_path / "even", world_size=1, align_by="id")
        party = Job(tmp_path)
        shardtool.stage(party.manifest, to=party.local)
        alone = ids_of(party.reader())
        launch("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 NODE_RANK=0")
        assert ids_of(party.reader(rank=0, world_size=1)) == alone
        with pytest.raises(shardtool.Error, match=r"aligned .* splits it among 2.*rank= and world_size="):
            len(party.reader())


def test_dropping_every_sample_is_refused(cluster):
    assert len(cluster.readers(15, remainder="drop")[0]) == 1
    with pytest.raises(shardtool.Error, match=r"every epoch would be empty.* only 15 samples .* batch_size is 16"):
        len(cluster.readers(16, remainder="drop")[0])
