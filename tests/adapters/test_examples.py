import numpy as np
import pyarrow.parquet as pq
import pytest

from featuredb.ingest import import_data


@pytest.mark.parametrize("script", ["pyg_sage.py", "pytorch_plan.py"])
def test_an_example_learns_its_generated_graph(run_example, tmp_path, script):
    assert float(run_example(script).split()[-1]) > 0.8  # guessing gives 0.125
    assert not any(tmp_path.iterdir())


def test_temporal_link_prediction_beats_edge_bank(run_example, real_data):
    *_, model, _, edge_bank = run_example("temporal_links.py", real_data / "uci" / "ml_uci.csv.gz").split()
    assert 0.7 < float(edge_bank) < float(model.rstrip(",")) - 0.05


def test_a_heterogeneous_model_learns_dblp_from_a_plan(run_example, real_data, db):
    import_data(real_data / "hgb" / "DBLP.zip", db)
    assert float(run_example("pyg_hetero.py", db.path).split()[-1]) > 0.85  # an author's own features give 0.80
    assert sorted(db.plan("hetero-example").tables) == ["author/x", "author/y", "paper/x", "term/x"]


def test_embeddings_are_exported_with_their_original_ids(run_example, tmp_path):
    assert float(run_example("embeddings.py").split()[-1]) > 0.9
    rows = pq.read_table(tmp_path / "embeddings.parquet").to_pylist()
    assert len(rows) == 4000 and np.mean([np.argmax(row["emb"]) == int(row["id"][5:]) % 4 for row in rows]) > 0.9


def test_formula_1_exports_predictions_by_driver(run_example, real_data, tmp_path):
    lines = run_example("formula1.py", real_data / "ergast-f1", "--epochs", "1").splitlines()
    assert float(lines[0].split()[-1]) > 0.6 and lines[-1].endswith("past rate 0.679")
    rows = pq.read_table(tmp_path / "driver-dnf.parquet").to_pandas()
    assert len(rows) == 702 and rows["y"].sum() == 495 and rows["id"].max() == 824  # as RelBench's test table has
