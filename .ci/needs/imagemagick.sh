# ImageMagick is the independent decoder for the sample images, so it is needed only where they lie.
if [ -d ../shared/data/formats ]; then
    magick_home="$HOME/.cache/edge-cil-ci/imagemagick"
    if [ ! -x "$magick_home/bin/magick" ]; then
        micromamba create --quiet --yes --prefix "$magick_home" --override-channels --channel conda-forge imagemagick
    fi
    export EDGE_CIL_TEST_MAGICK="$magick_home/bin/magick"
fi
