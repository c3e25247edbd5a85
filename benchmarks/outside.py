"""Other projects' files that no package holds. They lie in `../shared`, beside the checkout."""

from pathlib import Path

SHARED = Path(__file__).resolve().parents[2] / "shared"

# A repository on GitHub, and a path in it.
_SOURCES = {
    "clouds/bun000.ply": ("Minisal/ICP", "data/bun000.ply"),
    "clouds/bun045.ply": ("Minisal/ICP", "data/bun045.ply"),
    "clouds/000000.bin": ("kuixu/kitti_object_vis", "data/object/training/velodyne/000000.bin"),
    "clouds/table_scene_mug_stereo_textured.pcd": ("PointCloudLibrary/pcl", "test/table_scene_mug_stereo_textured.pcd"),
    "models/gtcrn.onnx": ("Xiaobin-Rong/gtcrn", "stream/onnx_models/gtcrn_simple.onnx"),
    "models/dtln_1.onnx": ("breizhn/DTLN", "pretrained_model/model_1.onnx"),
    "models/dtln_2.onnx": ("breizhn/DTLN", "pretrained_model/model_2.onnx"),
}


def shared_file(name):
    if not (SHARED / name).exists():
        repository, path = _SOURCES[name]
        raise FileNotFoundError(f"fetch {path} from github.com/{repository}, and save it as {SHARED / name}")
    return SHARED / name
