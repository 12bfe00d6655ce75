<annotation>
  <image>2008_000001</image>
  <visible_bounds xmin="1.88" ymin="1.23" width="61.39" height="58.46"/>
  <keypoints>
    <keypoint name="corner_3" visible="1" x="35.95" y="26.84"/>
    <keypoint name="corner_6" visible="1" x="49.55" y="42.15"/>
    <keypoint name="corner_0" visible="1" x="14.19" y="28.46"/>
    <keypoint name="corner_9" visible="1" x="25.56" y="32.12"/>
    <keypoint name="corner_2" visible="1" x="38.56" y="14.44"/>
    <keypoint name="corner_4" visible="1" x="51.76" y="21.2"/>
    <keypoint name="corner_1" visible="1" x="24.25" y="25.66"/>
    <keypoint name="corner_5" visible="1" x="47.8" y="31.89"/>
    <keypoint name="corner_8" visible="1" x="36.43" y="48.68"/>
    <keypoint name="corner_7" visible="1" x="35.34" y="35.11"/>
  </keypoints>
</annotation>
