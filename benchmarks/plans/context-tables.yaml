# The context-bias paper's Tables 3 to 9, and its appendix on ViTDet.
# For its ALDI++ rows, add a study whose `weights` is a checkpoint of that project.
needs: cityscapes with its foggy and rainy images, kitti_semantics and vkitti
cost: About 6 GPU days, of which half trains the 10 source models.
shared:
  cst: &cst
    src: cityscapes
    val: cityscapes
    train: {epochs: 100, imgsz: 2048}
    context: [context-cityscapes-val, context-cityscapes-foggy, context-cityscapes-rainy, context-cityscapes-kitti]
  kst: &kst {<<: *cst, src: kitti_semantics, train: {epochs: 100, imgsz: 1248}}
  vkc: &vkc
    src: vkitti:weather=clone,split=all
    val: vkitti:weather=fog,split=all
    train: {epochs: 100, imgsz: 1248}
    context: [context-vkitti-fog, context-vkitti-morning, context-vkitti-overcast, context-vkitti-rain, context-vkitti-sunset]
  yolo: &yolo {arch: yolo11n, train: {epochs: 100, imgsz: 1024}}
studies:
  - {<<: *cst, name: cst-res, arch: frcnn-r50}
  - {<<: *cst, name: cst-eff, arch: frcnn-effb0, train: {epochs: 200, imgsz: 1024}}
  - {<<: [*yolo, *cst], name: cst-yo}
  - {<<: *kst, name: kst-res, arch: frcnn-r50}
  - {<<: *kst, name: kst-eff, arch: frcnn-effb0, train: {epochs: 200, imgsz: 1248}}
  - {<<: [*yolo, *kst], name: kst-yo}
  - {<<: *vkc, name: vkc-res, arch: frcnn-r50}
  - {<<: *vkc, name: vkc-eff, arch: frcnn-effb0, train: {epochs: 200, imgsz: 1248}}
  - {<<: [*yolo, *vkc], name: vkc-yo}
  - {<<: *cst, name: cst-vitdet, arch: frcnn-vitdet, train: {epochs: 50, imgsz: 1024}}
