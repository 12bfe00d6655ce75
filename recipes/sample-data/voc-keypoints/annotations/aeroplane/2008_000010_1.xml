<annotation>
  <image>2008_000010</image>
  <visible_bounds xmin="1.07" ymin="1.04" width="60.54" height="56.98"/>
  <keypoints>
    <keypoint name="corner_0" visible="1" x="12.75" y="28.06"/>
    <keypoint name="corner_9" visible="1" x="22.63" y="31.28"/>
    <keypoint name="corner_1" visible="1" x="25.25" y="26.28"/>
    <keypoint name="corner_6" visible="1" x="47.24" y="40.87"/>
    <keypoint name="corner_4" visible="1" x="50.29" y="20.99"/>
    <keypoint name="corner_3" visible="1" x="35.24" y="26.61"/>
    <keypoint name="corner_2" visible="1" x="37.61" y="14.75"/>
    <keypoint name="corner_8" visible="1" x="32.58" y="44.81"/>
    <keypoint name="corner_7" visible="1" x="36.35" y="31.75"/>
  </keypoints>
</annotation>
