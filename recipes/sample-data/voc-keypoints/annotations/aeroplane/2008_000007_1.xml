<annotation>
  <image>2008_000007</image>
  <visible_bounds xmin="0.43" ymin="3.23" width="58.47" height="58.99"/>
  <keypoints>
    <keypoint name="corner_4" visible="1" x="47.63" y="21.06"/>
    <keypoint name="corner_8" visible="1" x="32.47" y="50.95"/>
    <keypoint name="corner_3" visible="1" x="33.31" y="28.83"/>
    <keypoint name="corner_7" visible="1" x="33.99" y="37.05"/>
    <keypoint name="corner_9" visible="1" x="22.18" y="34.93"/>
    <keypoint name="corner_5" visible="1" x="43.41" y="33.05"/>
  </keypoints>
</annotation>
