import gc
import os

import fsspec
import harness
import pytest
import stores
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def plain_machine(tmp_path_factory):
    """The tests run on the CPU and outside any Slurm job, wherever they are started. test_gpu.py asks for the GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("OMP_NUM_THREADS", "1")  # tests run side by side, and OpenMP's threads spin while they wait
        torch.set_num_threads(1)
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            patch.delenv(name)
        yield
    for launch in harness.LAUNCHES.values():
        launch.close()


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Keep what a module leaves behind out of later collections, whose pauses would spend those tests' time limits."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def s3_port():
    server = stores.start_moto()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def store(s3_port, tmp_path, monkeypatch):
    """A bucket, with this process and its children set up to reach it."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in stores.environment(s3_port).items():
        monkeypatch.setenv(name, value)
    made = stores.Store(s3_port, tmp_path)
    for name, value in (stores.environment(made.link.port) | made.machine()).items():
        monkeypatch.setenv(name, value)
    yield made
    made.link.close()


@pytest.fixture(scope="session")
def gcs_port():
    server = stores.start_gcs()
    yield server.server_port
    server.shutdown()


@pytest.fixture
def gcs(gcs_port, tmp_path, monkeypatch):
    """The same as `store`, for gs://."""
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
    made = stores.Store(gcs_port, tmp_path, "gs")
    for name, value in (stores.gcs_environment(made.link.port) | made.machine()).items():
        monkeypatch.setenv(name, value)
    yield made
    made.link.close()


# Slow tests: further ways to run one that CI does run, and rarer cases. CI would outlast its 30 minutes with them.
LONG = [
    "test_methods.py::*('fsdp', ",
    "test_updates_equal_plain_pytorch_on_the_whole_batch[2-",
    "test_a_hang_names_the_rank_that_is_stuck_and_prints_its_stack[sleep-0",
    "test_max_restarts_recovers_from_a_killed_worker",
    "test_machines_join_and_leave",
    "test_trl_stops_for_the_end_of_the_slurm_job_with_a_checkpoint",
    "test_a_second_stage_resumes_without_its_source_sharded_or_not",
    "test_train_warns_once_of_a_loss_that_needs_it[fsdp]",
    "test_several_processes_keep_it_or_refuse_at_once[fsdp-2]",
    "test_methods.py::*('torchrun', 2)",
    "test_whatever_hits_the_launcher_the_run_resumes_bit_for_bit[1]",
    "test_several_processes_get_one_s_result[fsdp-3]",
    "test_several_processes_keep_it_or_refuse_at_once[torchrun-3]",
    "test_multi_label_gives_the_same_model_and_thresholds_on_two_processes[fsdp]",
    "test_any_processes_train_on_the_same_batches_and_resume[torchrun-3]",
    "test_a_signal_to_every_process_stops_all_on_one_step_and_the_resume_is_exact[accelerate]",
    "test_a_read_that_blocks_on_one_rank_pauses_all[fsdp]",
    "test_two_machines[torchrun]",
    "test_a_terminated_job_is_resumed_to_the_end",
    "test_several_machines_need_no_shared_folder[False]",
    "test_the_survivors_save_the_last_whole_update[torchrun-6:1:raise]",
    "test_unreadable_examples_are_skipped_alike_on_any_processes[fsdp-0]",
    "test_the_example_notebook_runs_and_shows_a_table",
    "test_a_notebook_trains_with_a_callback_that_prints_a_sample",
    "test_the_gan_comes_near_the_real_digits",
    "test_a_hang_names_the_rank_that_is_stuck_and_prints_its_stack[collective-1",
    "test_a_sweep_that_is_paused_again_and_again_ends_as_an_unbroken_one[stop_file]",
    "test_the_error_of_the_rank_that_raised_is_the_one_shown[data-0]",
    "test_the_survivors_save_within_seconds[raises when sharded]",
    "test_an_unsent_checkpoint_counts_unless_another_machine_has_trained[elsewhere0",
    "test_any_processes_get_the_same_samples_and_weights_and_one_carries_them_on[3-",
    "test_several_ranks_report_a_mistake_once[a missing file]",
    "test_a_program_written_against_the_release_works[script-torchrun]",
    "test_a_sweep_in_a_bucket_goes_on_from_another_machine",
    "test_a_rank_that_calls_evaluate_alone_is_named",
    "test_a_reward_model_trains_evaluates_and_predicts_what_transformers_gives",
    "test_a_recipe_from_a_cell_in_a_real_kernel",
    "test_restarts_share_the_time_limit_and_a_signal_ends_them",
    "test_a_job_that_was_told_to_stop_is_not_restarted_when_its_pause_fails",
    "test_a_folder_that_the_machines_do_not_share_is_named_on_both",
    "test_the_error_of_the_rank_that_raised_is_the_one_shown[data-1",
    "test_several_ranks_report_a_mistake_once[a loss of the wrong shape]",
    "test_a_job_whose_last_upload_failed_says_where_its_checkpoint_is[silent",
    "test_the_order_is_the_library_s_and_any_place_is_found_without_a_replay[twice",
    "test_each_trial_is_the_run_that_train_gives[regression]",
    "test_each_trial_is_the_run_that_train_gives[multi-label]",
    "test_no_layer_is_whole_at_the_end_of_a_forward_pass",
    "test_callbacks_get_their_own_state_back_on_every_rank",
    "test_a_checkpoint_may_hold_objects_whose_classes_come_with_the_recipe",
    "test_promises.py::test_two_processes_get_one_s_result[torchrun]",
]


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the cases that CI has no time for")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise go through all that torch and transformers hold.


def pytest_unconfigure():
    gc.unfreeze()  # Triton, which comes with torch's CUDA builds, would report what is frozen as leaked.


def pytest_collection_modifyitems(config, items):
    for item in () if config.getoption("long") else items:
        listed = any(all(part in item.nodeid for part in pattern.split("*")) for pattern in LONG)
        if listed or item.get_closest_marker("long"):
            item.add_marker(pytest.mark.skip(reason="needs --long"))
