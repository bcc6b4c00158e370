import pytest
import transformers as hf


def test_the_modern_preset_holds_one_copy_of_its_model_and_fits_24_gb(cli, tmp_path):
    # The class's other defaults are those of Qwen3.5-4B.
    text = {"hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": True}
    vision = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560}
    config = hf.Qwen3_5Config(
        text_config=text, vision_config=vision, tie_word_embeddings=True, dtype="bfloat16"
    )
    config.save_pretrained(tmp_path / "qwen")
    names = ("reasoner", "observer", "teacher")
    models = [word for name in names for word in ("--set", f"members.{name}.model={tmp_path / 'qwen'}")]
    for stage in ("sft", "ppo"):
        plan = cli(
            stage, "--config", "modern", "--out", tmp_path / "run", "--dry-run", "--json", *models
        ).json
        reasoner, observer = plan["members"]["reasoner"], plan["members"]["observer"]
        assert reasoner["kv_bytes_per_token"] == 8 * 2 * 4 * 256 * 2
        assert observer["trained_parameters"] == 16 * (8 * (2 * 2560 + 8192 + 1024) + 24 * (2560 + 8192))
        assert reasoner["weights_gib"] == pytest.approx(4.54e9 * 2 / 2**30, rel=0.01)
        assert observer["weights_gib"] == observer["download_gib"] == 0
        assert 12 < plan["peak_gib"] < 20
