# The default method on each detector family, scaled down for a CPU: small images, short schedules, few proposals.
needs: kitti, kitti_semantics, bdd100k and carla
cost: About four hours on one CPU core.
shared:
  small: &small
    src: kitti
    methods: [auto]
    settings: {imgsz: 512, batch: 4}
    train: {classes: [car, pedestrian, cyclist], steps: 1200}
    adapt: {steps: 200, keep_candidates: true}
    images: 100
    val_images: 100
  bdd: &bdd {<<: *small, tgt: bdd100k, val: bdd100k}
  fog: &fog {<<: *small, tgt: kitti, val: kitti_semantics, variant: fog}
  yolo: &yolo {weights: ../models/yolo11n-kitti.pt, settings: {}}
  vgg: &vgg {arch: frcnn-vgg16, regions: 64, train: {classes: [car, pedestrian, cyclist], steps: 800}}
studies:
  - {<<: [*yolo, *bdd], name: yolo11n-bdd100k}
  - {<<: [*yolo, *fog], name: yolo11n-fog}
  - <<: *small
    name: yolo11n-carla-to-kitti
    arch: yolo11n
    src: carla
    settings: {}
    train: {classes: [vehicle], steps: 600}
    tgt: kitti
    val: kitti_semantics
  - {<<: *fog, name: effdet-d0-fog, arch: effdet-d0}
  - {<<: *bdd, name: effdet-d0-bdd100k, arch: effdet-d0}
  - {<<: *fog, name: frcnn-effb0-fog, arch: frcnn-effb0, regions: 64}
  - {<<: *bdd, name: frcnn-effb0-bdd100k, arch: frcnn-effb0, regions: 64}
  - {<<: *fog, name: frcnn-r50-fog, arch: frcnn-r50, regions: 64}
  - {<<: *bdd, name: frcnn-r50-bdd100k, arch: frcnn-r50, regions: 64}
  - {<<: [*vgg, *fog], name: frcnn-vgg16-fog}
  - {<<: [*vgg, *bdd], name: frcnn-vgg16-bdd100k}
