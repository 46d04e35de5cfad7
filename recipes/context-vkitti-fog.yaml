# The context-bias paper's pair VKC to VKF.
src: vkitti:weather=clone,split=all
tgt: vkitti:weather=fog,split=all
probe: {statistics: paper, cam_objects: 3000}
