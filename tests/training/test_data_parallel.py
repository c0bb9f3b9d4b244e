from datetime import timedelta

import torch
import torch.distributed as dist

from slime.backends.megatron_utils.process_group import join
from slime.memory.sizes import Placement
from tests.training.harness import PlainTrainer, make_samples, make_trainer, shard_of, train_both, weights_of

FLAGS = "--use-kl-loss --kl-loss-type k3 --kl-loss-coef 0.3 --num-steps-per-rollout 2 --balance-data"


def one_of_two(rank, model, folder):
    torch.set_num_threads(1)
    join(dist.FileStore(str(folder / "store"), 2), rank, 2, torch.device("cpu"), timedelta(minutes=2))
    trainer, config = make_trainer(model, f"{FLAGS} --save {folder}/saved", Placement(True, True, True))
    train_both(trainer, PlainTrainer(model, config), range(2))
    trainer.save(1)

    # One sample has an advantage, so a rank whose samples are all masked has nothing to compute.
    trainer, config = make_trainer(model)
    plain, samples = PlainTrainer(model, config), make_samples(0)
    for sample in samples[1:]:
        sample.loss_mask = [0] * sample.response_length
    trainer.train(0, shard_of(samples, config))
    plain.train(samples)
    torch.testing.assert_close(weights_of(trainer), plain.weights(), atol=1e-5, rtol=0)


def test_two_trainers_match_the_plain_one_and_one_trainer_resumes_from_them(tiny_model, tmp_path):
    torch.multiprocessing.spawn(one_of_two, (tiny_model, tmp_path), nprocs=2)
    trainer, config = make_trainer(tiny_model, f"{FLAGS} --load {tmp_path}/saved")
    plain = PlainTrainer(tiny_model, config)
    for rollout_id in range(2):
        plain.train(make_samples(rollout_id))
    train_both(trainer, plain, [2])
